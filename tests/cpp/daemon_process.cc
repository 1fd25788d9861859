#include "tests/cpp/daemon_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace tensorlend::testing {

DaemonProcess::DaemonProcess(std::vector<std::string> flags)
    : flags_(std::move(flags)) {
  PCHECK(mkdtemp(directory_.data()) != nullptr);
  Start();
}

DaemonProcess::~DaemonProcess() {
  // An orderly end, which is when a sanitized daemon looks for leaks.
  if (pid_ != 0) {
    kill(pid_, SIGTERM);
    kill(pid_, SIGCONT);
    waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

void DaemonProcess::Start() {
  std::array<int, 2> pair = {};
  PCHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair.data()) == 0);
  lifeline_.Reset(pair[0]);
  internal::UniqueFd theirs(pair[1]);
  PCHECK(fcntl(theirs.get(), F_SETFD, 0) == 0);

  std::vector<std::string> arguments = {
      std::filesystem::read_symlink("/proc/self/exe")
          .replace_filename("tensorlend-daemon"),
      "--address=" + address(), absl::StrCat("--parent-fd=", theirs.get())};
  arguments.insert(arguments.end(), flags_.begin(), flags_.end());
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  CHECK_EQ(posix_spawn(&pid_, argv[0], nullptr, nullptr, argv.data(), environ),
           0);
  theirs.Reset();

  std::string line(1024, '\0');
  const ssize_t length = read(lifeline_.get(), line.data(), line.size());
  CHECK(length > 0 && line[length - 1] == '\n') << line.c_str();
  for (std::string_view said : absl::StrSplit(line, '\n')) {
    if (absl::ConsumePrefix(&said, "tcp ")) tcp_address_ = said;
  }
}

void DaemonProcess::Kill() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

Client DaemonProcess::Connect(std::string name) const {
  return Client::Connect({.address = address(), .name = std::move(name)})
      .value();
}

}  // namespace tensorlend::testing
