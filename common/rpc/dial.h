// Dialling a daemon with gRPC, from a client or from another daemon.
#ifndef TENSORLEND_COMMON_RPC_DIAL_H_
#define TENSORLEND_COMMON_RPC_DIAL_H_

#include <memory>

#include "common/rpc/dial_plan.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

namespace tensorlend::internal {

// Returns a channel with a connection of its own, made by its first call. It
// goes straight to the address, never through a proxy, and fails its calls once
// the daemon stops answering pings.
std::shared_ptr<grpc::Channel> Dial(const DialPlan& plan);

// Gives a call on that channel the token and the client's name.
void Introduce(const DialPlan& plan, grpc::ClientContext& call);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_RPC_DIAL_H_
