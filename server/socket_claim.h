#ifndef TENSORLEND_SERVER_SOCKET_CLAIM_H_
#define TENSORLEND_SERVER_SOCKET_CLAIM_H_

#include <memory>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/unique_fd.h"

namespace tensorlend::internal {

// The sole right to listen at an address: a lock on "<path>.lock", which the
// kernel drops however the daemon ends. Destroying it removes the files.
class SocketClaim {
 public:
  // Creates the directory if need be, and clears away a dead daemon's sockets.
  // Fails with AlreadyExists if a daemon is running there.
  static absl::StatusOr<std::unique_ptr<SocketClaim>> Acquire(
      const Address& address);
  SocketClaim(const SocketClaim&) = delete;
  SocketClaim& operator=(const SocketClaim&) = delete;
  ~SocketClaim();

 private:
  SocketClaim(Address address, UniqueFd lock)
      : address_(std::move(address)), lock_(std::move(lock)) {}

  absl::Status RemoveSockets() const;

  Address address_;
  UniqueFd lock_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_SOCKET_CLAIM_H_
