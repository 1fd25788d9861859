#include "server/socket_claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/status.h"
#include "common/text.h"

namespace tensorlend::internal {
namespace {

std::string LockPath(const Address& address) {
  return address.path() + ".lock";
}

absl::StatusOr<UniqueFd> Lock(const Address& address) {
  const std::string path = LockPath(address);
  const std::string failure = "Cannot lock " + Quote(path);
  while (true) {
    UniqueFd lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW,
                       S_IRUSR | S_IWUSR));
    if (!lock.valid() || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) return absl::ErrnoToStatus(errno, failure);
      return absl::AlreadyExistsError(absl::StrFormat(
          "Another daemon is already serving %s.", Quote(address.path())));
    }
    // A daemon that was stopping may have removed the file since it was opened.
    struct stat info = {};
    if (fstat(lock.get(), &info) != 0) {
      return absl::ErrnoToStatus(errno, failure);
    }
    if (info.st_nlink > 0) return lock;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<SocketClaim>> SocketClaim::Acquire(
    const Address& address) {
  const std::filesystem::path directory =
      std::filesystem::path(address.path()).parent_path();
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) {
    return absl::ErrnoToStatus(error.value(),
                               "Cannot create " + Quote(directory.native()));
  }
  TL_RETURN_IF_ERROR(address.CheckDirectory());
  TL_ASSIGN_OR_RETURN(UniqueFd lock, Lock(address));
  std::unique_ptr<SocketClaim> claim(new SocketClaim(address, std::move(lock)));
  TL_RETURN_IF_ERROR(claim->RemoveSockets());
  return claim;
}

absl::Status SocketClaim::RemoveSockets() const {
  for (const std::string& path : {address_.path(), address_.local_path()}) {
    struct stat info = {};
    if (lstat(path.c_str(), &info) != 0) continue;
    if (!S_ISSOCK(info.st_mode)) {
      return absl::AlreadyExistsError(
          absl::StrFormat("%s exists and is not a socket.", Quote(path)));
    }
    unlink(path.c_str());
  }
  return absl::OkStatus();
}

SocketClaim::~SocketClaim() {
  RemoveSockets().IgnoreError();
  unlink(LockPath(address_).c_str());
}

}  // namespace tensorlend::internal
