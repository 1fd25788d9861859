// Adapters between gRPC's callback API and GrpcCall. Each deletes itself.
#ifndef TENSORLEND_SERVER_GRPC_REACTORS_H_
#define TENSORLEND_SERVER_GRPC_REACTORS_H_

#include <string>
#include <utility>

#include "common/bounds.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/event_loop.h"
#include "server/grpc_call.h"
#include "tensorlend/v1/store.pb.h"

namespace tensorlend::internal {

// What a stock gRPC client accepts in one message.
inline constexpr uint64_t kGrpcMessageBytes = 4 * kMiB;

struct ReactorContext {
  EventLoop& loop;
  Handlers& handlers;
  grpc::CallbackServerContext& call;
  bool remote;
};

template <typename Base>
class Reactor : public Base {
 public:
  explicit Reactor(ReactorContext context)
      : context_(context),
        call_(context.handlers, Caller::Of(context.call, context.remote)) {}

  GrpcCall& call() { return call_; }
  void OnLoop(Task task) { context_.loop.Post(std::move(task)); }

  void Conclude(const absl::Status& status) {
    ok_ = status.ok();
    if (ok_) return this->Finish(grpc::Status::OK);
    // First, so that the caller's next call finds that nothing has changed.
    OnLoop([this, status] {
      call_.Undo();
      this->Finish(grpc::Status(static_cast<grpc::StatusCode>(status.code()),
                                std::string(status.message())));
    });
  }

  // Concludes with `result` as the response.
  template <typename Response>
  void Respond(absl::StatusOr<Response> result, Response& response) {
    if (!result.ok()) return Conclude(result.status());
    response = *std::move(result);
    Conclude(absl::OkStatus());
  }

  void OnCancel() override {
    OnLoop([this] { call_.Cancel(); });
  }

  void OnDone() override {
    OnLoop([this, cancelled = context_.call.IsCancelled()] {
      call_.End(/*delivered=*/ok_ && !cancelled);
      delete this;
    });
  }

 protected:
  bool IsCancelled() const { return context_.call.IsCancelled(); }

 private:
  ReactorContext context_;
  GrpcCall call_;
  bool ok_ = false;
};

using UnaryReactor = Reactor<grpc::ServerUnaryReactor>;

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_GRPC_REACTORS_H_
