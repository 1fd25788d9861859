#ifndef TENSORLEND_SERVER_GRPC_SERVER_H_
#define TENSORLEND_SERVER_GRPC_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "common/address.h"

namespace tensorlend::internal {

class EventLoop;
class Handlers;

// Serves TensorService, health checks and reflection.
class GrpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      EventLoop& loop, Handlers& handlers, const Address& address);
  virtual ~GrpcServer() = default;

  virtual void StopAccepting() = 0;

  // After StopAccepting, ends every call and blocks until they have ended. That
  // needs the event loop, so call it on another thread.
  virtual void Shutdown() = 0;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_GRPC_SERVER_H_
