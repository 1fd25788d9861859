#include "tests/benchmarks/echo_process.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "absl/log/check.h"

namespace tensorlend::benchmarks {
namespace {

// The same sizes as in echo_process.py.
constexpr ssize_t kRequestBytes = 20;
constexpr ssize_t kReplyBytes = 56;

[[noreturn]] void Answer(int socket) {
  std::array<char, kReplyBytes> bytes = {};
  while (recv(socket, bytes.data(), kRequestBytes, MSG_WAITALL) > 0) {
    send(socket, bytes.data(), kReplyBytes, MSG_NOSIGNAL);
  }
  _exit(0);
}

}  // namespace

EchoProcess::EchoProcess() {
  std::array<int, 2> pair = {};
  PCHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair.data()) == 0);
  socket_.Reset(pair[0]);
  const internal::UniqueFd theirs(pair[1]);
  pid_ = fork();
  PCHECK(pid_ >= 0);
  if (pid_ == 0) {
    socket_.Reset();
    Answer(theirs.get());
  }
}

EchoProcess::~EchoProcess() {
  shutdown(socket_.get(), SHUT_RDWR);
  waitpid(pid_, nullptr, 0);
}

void EchoProcess::RoundTrip() const {
  std::array<char, kReplyBytes> bytes = {};
  PCHECK(send(socket_.get(), bytes.data(), kRequestBytes, MSG_NOSIGNAL) ==
         kRequestBytes);
  PCHECK(recv(socket_.get(), bytes.data(), kReplyBytes, MSG_WAITALL) ==
         kReplyBytes);
}

}  // namespace tensorlend::benchmarks
