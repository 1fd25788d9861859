// How a gRPC request gets in. gRPC would parse it unseen, at any cost, so each
// method takes the bytes, and the daemon parses what it has room for.
#ifndef TENSORLEND_SERVER_GRPC_REQUESTS_H_
#define TENSORLEND_SERVER_GRPC_REQUESTS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "common/bounds.h"
#include "common/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/impl/serialization_traits.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/traffic.h"

namespace tensorlend::internal {

// What gRPC and the daemon keep for a call, beyond its messages.
inline constexpr uint64_t kGrpcCallBytes = 16 * kKiB;

// A request that has arrived. Mutable, as gRPC lends it as a constant.
template <typename Request>
struct Arrival {
  mutable grpc::ByteBuffer bytes;
  mutable Request message;
  mutable Allowance::Claim claim;
};

// Moves `bytes` into `message`, and returns about how much memory that takes.
// With `remote`, it also sees that no field called `session` or `holder` names
// a local client's session.
absl::StatusOr<uint64_t> ParseRequest(grpc::ByteBuffer& bytes,
                                      google::protobuf::Message& message,
                                      const Traffic& traffic, bool remote);

// Whether its client can make a call last.
template <typename Request>
bool MayWait(const Request& request) {
  if constexpr (requires { request.timeout(); }) {
    return request.timeout() > 0;
  } else if constexpr (requires { request.get(); }) {
    return MayWait(request.get());
  } else {
    return requires { request.client_name(); };  // A session's stream.
  }
}

// Parses the only request of a call, which counts for as long as it exists.
template <typename Request>
absl::Status Admit(const Arrival<Request>& request, Traffic& traffic,
                   bool remote) {
  TL_ASSIGN_OR_RETURN(
      const uint64_t cost,
      ParseRequest(request.bytes, request.message, traffic, remote));
  Allowance& allowance =
      MayWait(request.message) ? traffic.waiting_calls : traffic.grpc_calls;
  // A handler may copy its request.
  TL_ASSIGN_OR_RETURN(request.claim,
                      allowance.TakeIfRoom(kGrpcCallBytes + (2 * cost)));
  return absl::OkStatus();
}

}  // namespace tensorlend::internal

template <typename Request>
class grpc::SerializationTraits<tensorlend::internal::Arrival<Request>> {
 public:
  static Status Deserialize(ByteBuffer* bytes,
                            tensorlend::internal::Arrival<Request>* request) {
    request->bytes.Clear();
    request->bytes.Swap(bytes);
    return Status::OK;
  }
};

#endif  // TENSORLEND_SERVER_GRPC_REQUESTS_H_
