#include "server/grpc_server.h"

#include <chrono>

#include "absl/log/log.h"
#include "common/status.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/grpc_front_end.h"
#include "server/grpc_reactors.h"
#include "server/listener.h"
#include "tensorlend/v1/service.grpc.pb.h"

namespace tensorlend::internal {
namespace {

class Server final : public GrpcServer {
 public:
  Server(EventLoop& loop, Handlers& handlers)
      : service_(MakeGrpcService(loop, handlers)) {}

  absl::Status Listen(EventLoop& loop, const Address& address) {
    TL_ASSIGN_OR_RETURN(listener_, Listener::Start(loop, address.path(),
                                                   [this](UniqueFd socket) {
                                                     Adopt(std::move(socket));
                                                   }));
    return absl::OkStatus();
  }

  void StopAccepting() override { listener_.reset(); }

  void Shutdown() override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    // Time for the last responses to leave. Streams are then cancelled.
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::milliseconds(200));
  }

 private:
  void Adopt(UniqueFd socket) {
    // gRPC's threads wake every second or so, so they wait for a first client.
    if (server_ == nullptr) Build();
    const absl::Status status =
        server_ == nullptr ? absl::InternalError("It did not start.")
                           : inlet_->AcceptConnectedFd(socket.Release());
    if (!status.ok()) {
      LOG_EVERY_N_SEC(WARNING, 10) << "gRPC refused a client: " << status;
    }
  }

  void Build() {
    constexpr int kMinPingIntervalMs = 1000;
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.experimental().AddPassiveListener(grpc::InsecureServerCredentials(),
                                              inlet_);
    builder.SetMaxReceiveMessageSize(kGrpcMessageBytes);
    // By default, gRPC hangs up on idle clients that send keepalive pings.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(
        GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
        kMinPingIntervalMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.RegisterService(service_.get());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->SetServingStatus(
        v1::TensorService::service_full_name(), true);
  }

  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::PassiveListener> inlet_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    EventLoop& loop, Handlers& handlers, const Address& address) {
  auto server = std::make_unique<Server>(loop, handlers);
  TL_RETURN_IF_ERROR(server->Listen(loop, address));
  return server;
}

}  // namespace tensorlend::internal
