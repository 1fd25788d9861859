// Adapters between gRPC's callback API and GrpcCall. Each deletes itself.
#ifndef TENSORLEND_SERVER_GRPC_REACTORS_H_
#define TENSORLEND_SERVER_GRPC_REACTORS_H_

#include <string>
#include <utility>

#include "absl/strings/str_format.h"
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

class SessionReactor final
    : public Reactor<grpc::ServerWriteReactor<v1::OpenSessionResponse>> {
 public:
  SessionReactor(ReactorContext context, const v1::OpenSessionRequest& request)
      : Reactor(context) {
    OnLoop([this, &request] {
      const absl::StatusOr<SessionId> id =
          call().OpenSession(Session::Kind::kStream, request.client_name());
      if (!id.ok()) return Conclude(id.status());
      response_.set_session(*id);
      StartWrite(&response_);
    });
  }

  void OnCancel() override {
    OnLoop([this] {
      if (response_.session() != 0) Conclude(absl::CancelledError());
    });
  }

 private:
  v1::OpenSessionResponse response_;
};

class UploadReactor final
    : public Reactor<grpc::ServerReadReactor<v1::UploadRequest>> {
 public:
  UploadReactor(ReactorContext context, v1::UploadResponse& response)
      : Reactor(context), response_(response) {
    StartRead(&request_);
  }

  void OnReadDone(bool ok) override {
    const bool first = !std::exchange(started_, true);
    if (!ok && IsCancelled()) return Conclude(absl::CancelledError());
    if (first != (ok && request_.has_put())) {
      return Conclude(absl::InvalidArgumentError(
          "An upload has `put` in its first message, and in no other."));
    }
    if (!ok) return OnLoop([this] { Publish(); });
    if (!first) return Consume();
    OnLoop([this] {
      call().Stage(std::move(*request_.mutable_put()), /*streamed=*/true,
                   [this](const absl::Status& status) {
                     status.ok() ? Consume() : Conclude(status);
                   });
    });
  }

 private:
  void Consume() {
    Payload& payload = call().payload();
    if (request_.data().size() > payload.remaining()) {
      return Conclude(absl::InvalidArgumentError(absl::StrFormat(
          "The upload has at least %d bytes more than its tensors take.",
          request_.data().size() - payload.remaining())));
    }
    const absl::Status status = payload.Write(request_.data());
    status.ok() ? StartRead(&request_) : Conclude(status);
  }

  void Publish() {
    const absl::StatusOr<v1::PutResponse> put = call().Publish();
    if (put.ok()) response_.set_ref(put->ref());
    Conclude(put.status());
  }

  v1::UploadRequest request_;
  v1::UploadResponse& response_;
  bool started_ = false;
};

class DownloadReactor final
    : public Reactor<grpc::ServerWriteReactor<v1::DownloadResponse>> {
 public:
  DownloadReactor(ReactorContext context, const v1::DownloadRequest& request)
      : Reactor(context) {
    OnLoop([this, &request] {
      call().Get(request.get(), /*by_copy=*/true,
                 [this](absl::StatusOr<v1::Value> value) {
                   if (!value.ok()) return Conclude(value.status());
                   *response_.mutable_value() = *std::move(value);
                   StartWrite(&response_);
                 });
    });
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return Conclude(absl::CancelledError());
    if (call().payload().remaining() == 0) return Conclude(absl::OkStatus());
    response_.clear_value();
    const absl::Status status =
        call().payload().Read(kMiB, *response_.mutable_data());
    status.ok() ? StartWrite(&response_) : Conclude(status);
  }

 private:
  v1::DownloadResponse response_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_GRPC_REACTORS_H_
