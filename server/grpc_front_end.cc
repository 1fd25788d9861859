#include "server/grpc_front_end.h"

#include <chrono>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_format.h"
#include "common/messages.h"
#include "common/status.h"
#include "common/text.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/grpc_reactors.h"
#include "server/listener.h"
#include "tensorlend/v1/service.grpc.pb.h"

namespace tensorlend::internal {
namespace {

using Context = grpc::CallbackServerContext;

// Moves the bytes of `payload` into the tensors of `value`.
absl::Status Inline(Payload& payload, v1::Value& value) {
  constexpr uint64_t kFramingPerTensor = 16;
  if (value.ByteSizeLong() + payload.remaining() +
          (kFramingPerTensor * (value.tensors_size() + 1)) >
      kGrpcMessageBytes) {
    return absl::OutOfRangeError(absl::StrFormat(
        "The value has %s, too many for one gRPC message. Use Download.",
        FormatBytes(payload.remaining())));
  }
  for (v1::Tensor& tensor : *value.mutable_tensors()) {
    TL_ASSIGN_OR_RETURN(const Spec spec, ReadSpec(tensor));
    TL_RETURN_IF_ERROR(payload.Read(spec.nbytes, *tensor.mutable_data()));
  }
  return absl::OkStatus();
}

class Service final : public v1::TensorService::CallbackService {
 public:
  Service(EventLoop& loop, Handlers& handlers)
      : loop_(loop), handlers_(handlers) {}

  grpc::ServerWriteReactor<v1::OpenSessionResponse>* OpenSession(
      Context* context, const v1::OpenSessionRequest* request) override {
    return new SessionReactor(With(context), *request);
  }

  grpc::ServerUnaryReactor* Allocate(Context* context,
                                     const v1::AllocateRequest* request,
                                     v1::AllocateResponse* response) override {
    return Unary(context, [=](UnaryReactor* reactor) {
      reactor->call().Allocate(
          *request, [=](absl::StatusOr<v1::AllocateResponse> blocks) {
            reactor->Respond(std::move(blocks), *response);
          });
    });
  }

  grpc::ServerUnaryReactor* Put(Context* context, const v1::PutRequest* request,
                                v1::PutResponse* response) override {
    return Unary(context, [=, put = *request](UnaryReactor* reactor) mutable {
      reactor->call().Stage(
          std::move(put), /*streamed=*/false, [=](const absl::Status& status) {
            if (!status.ok()) return reactor->Conclude(status);
            reactor->Respond(reactor->call().Publish(), *response);
          });
    });
  }

  grpc::ServerUnaryReactor* Get(Context* context, const v1::GetRequest* request,
                                v1::GetResponse* response) override {
    return Unary(context, [=](UnaryReactor* reactor) {
      const bool by_copy = request->session() == 0;
      reactor->call().Get(
          *request, by_copy, [=](absl::StatusOr<v1::Value> value) {
            if (value.ok() && by_copy) {
              const absl::Status status =
                  Inline(reactor->call().payload(), *value);
              if (!status.ok()) return reactor->Conclude(status);
            }
            reactor->Respond(std::move(value), *response->mutable_value());
          });
    });
  }

  grpc::ServerReadReactor<v1::UploadRequest>* Upload(
      Context* context, v1::UploadResponse* response) override {
    return new UploadReactor(With(context), *response);
  }

  grpc::ServerWriteReactor<v1::DownloadResponse>* Download(
      Context* context, const v1::DownloadRequest* request) override {
    return new DownloadReactor(With(context), *request);
  }

  grpc::ServerUnaryReactor* Release(
      Context* context, const v1::ReleaseRequest* request,
      v1::ReleaseResponse* /*response*/) override {
    return Unary(context, [=, this](UnaryReactor* reactor) {
      handlers_.CloseSegments(request->session(), request->closed_segments());
      reactor->Conclude(
          handlers_.Release(request->session(), request->block_ids()));
    });
  }

  grpc::ServerUnaryReactor* Copy(Context* context,
                                 const v1::CopyRequest* request,
                                 v1::CopyResponse* /*response*/) override {
    return Unary(context, [=](UnaryReactor* reactor) {
      reactor->call().Copy(*request,
                           [=](const absl::StatusOr<v1::CopyResponse>& copied) {
                             reactor->Conclude(copied.status());
                           });
    });
  }

  grpc::ServerUnaryReactor* Run(Context* context, const v1::RunRequest* request,
                                v1::RunResponse* response) override {
    return Unary(context, [=, run = *request](UnaryReactor* reactor) mutable {
      reactor->call().Run(
          std::move(run), [=](absl::StatusOr<v1::RunResponse> result) {
            if (result.ok() && request->session() == 0) {
              const absl::Status status =
                  Inline(reactor->call().payload(), *result->mutable_outputs());
              if (!status.ok()) return reactor->Conclude(status);
            }
            reactor->Respond(std::move(result), *response);
          });
    });
  }

  grpc::ServerUnaryReactor* Delete(Context* context,
                                   const v1::DeleteRequest* request,
                                   v1::DeleteResponse* /*response*/) override {
    return Unary(context, [=, this](UnaryReactor* reactor) {
      reactor->Conclude(handlers_.Delete(*request));
    });
  }

  grpc::ServerUnaryReactor* List(Context* context,
                                 const v1::ListRequest* request,
                                 v1::ListResponse* response) override {
    return Unary(context, [=, this](UnaryReactor* reactor) {
      *response = handlers_.List(*request);
      reactor->Conclude(absl::OkStatus());
    });
  }

  grpc::ServerUnaryReactor* Stats(Context* context,
                                  const v1::StatsRequest* /*request*/,
                                  v1::StatsResponse* response) override {
    return Unary(context, [=, this](UnaryReactor* reactor) {
      *response = handlers_.Stats();
      reactor->Conclude(absl::OkStatus());
    });
  }

 private:
  ReactorContext With(Context* context) { return {loop_, handlers_, *context}; }

  // Runs `handle` on the event loop. It must see that the call is concluded.
  UnaryReactor* Unary(Context* context,
                      absl::AnyInvocable<void(UnaryReactor*)> handle) {
    auto* reactor = new UnaryReactor(With(context));
    reactor->OnLoop(
        [reactor, handle = std::move(handle)]() mutable { handle(reactor); });
    return reactor;
  }

  EventLoop& loop_;
  Handlers& handlers_;
};

class Server final : public GrpcFrontEnd {
 public:
  Server(EventLoop& loop, Handlers& handlers) : service_(loop, handlers) {}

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
    builder.RegisterService(&service_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->SetServingStatus(
        v1::TensorService::service_full_name(), true);
  }

  Service service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::PassiveListener> inlet_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcFrontEnd>> GrpcFrontEnd::Start(
    EventLoop& loop, Handlers& handlers, const Address& address) {
  auto server = std::make_unique<Server>(loop, handlers);
  TL_RETURN_IF_ERROR(server->Listen(loop, address));
  return server;
}

}  // namespace tensorlend::internal
