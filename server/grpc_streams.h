#ifndef TENSORLEND_SERVER_GRPC_TAKE_H_
#define TENSORLEND_SERVER_GRPC_TAKE_H_

#include <utility>

#include "server/grpc_reactors.h"

namespace tensorlend::internal {

// Downloads a value that is taken, and ends well only once that is confirmed.
// GrpcCall undoes a take that ends in any other way.
class TakeReactor final
    : public Reactor<
          grpc::ServerBidiReactor<v1::TakeRequest, v1::TakeResponse>> {
 public:
  explicit TakeReactor(ReactorContext context) : Reactor(context) {
    StartRead(&request_);
  }

  void OnReadDone(bool ok) override {
    const bool first = !std::exchange(started_, true);
    if (!ok && IsCancelled()) return Conclude(absl::CancelledError());
    if (!ok || !(first ? request_.has_get() : request_.confirm())) {
      return Conclude(absl::InvalidArgumentError(
          "A take has `get` in its first message, and `confirm` in its "
          "second."));
    }
    if (!first) return Conclude(absl::OkStatus());
    request_.mutable_get()->set_take(true);
    OnLoop([this] {
      call().Get(request_.get(), /*by_copy=*/true,
                 [this](absl::StatusOr<v1::Value> value) {
                   if (!value.ok()) return Conclude(value.status());
                   *response_.mutable_value() = *std::move(value);
                   StartWrite(&response_);
                 });
    });
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return Conclude(absl::CancelledError());
    if (call().payload().remaining() == 0) return StartRead(&request_);
    response_.clear_value();
    const absl::Status status =
        call().payload().Read(kMiB, *response_.mutable_data());
    status.ok() ? StartWrite(&response_) : Conclude(status);
  }

 private:
  v1::TakeRequest request_;
  v1::TakeResponse response_;
  bool started_ = false;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_GRPC_TAKE_H_
