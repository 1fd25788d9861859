#ifndef TENSORLEND_CLIENT_REMOTE_REMOTE_LINK_H_
#define TENSORLEND_CLIENT_REMOTE_REMOTE_LINK_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/remote/remote_connection.h"
#include "tensorlend/v1/local.pb.h"

namespace tensorlend::internal {

// What a client of "host:port" keeps from one connection to the next.
// Thread-safe. In a child forked after any such client was made, it only fails.
class RemoteLink {
 public:
  // `check` fails on an interrupt, and once the client is closed.
  RemoteLink(DialPlan plan, absl::Duration timeout,
             std::function<absl::Status()> check);
  RemoteLink(const RemoteLink&) = delete;
  RemoteLink& operator=(const RemoteLink&) = delete;

  // Returns a live connection, waiting for the daemon if a new one is needed.
  absl::StatusOr<std::shared_ptr<RemoteConnection>> Connect();

  // Makes a request of the local socket that involves no memory, as the unary
  // method of the same name: StatsRequest goes to Stats.
  absl::StatusOr<v1::DaemonFrame> Call(const v1::ClientFrame& frame);

  // `check` must fail from now on.
  void Close(bool wait);

 private:
  absl::StatusOr<std::shared_ptr<RemoteConnection>> Redial();

  DialPlan plan_;
  absl::Duration timeout_;
  std::function<absl::Status()> check_;
  // Guarded by ForkLock().
  bool closed_ = false;
  std::shared_ptr<RemoteConnection> connection_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_REMOTE_REMOTE_LINK_H_
