#include "client/fetch.h"

#include <memory>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "common/messages.h"
#include "common/ref.h"
#include "common/status.h"

namespace tensorlend::internal {
namespace {

// Completes `state` as a view of `tensor`, or a copy if `options` ask for one.
absl::StatusOr<Tensor> OpenTensor(Link& link, const v1::Tensor& tensor,
                                  const GetOptions& options,
                                  const Patience& patience, TensorState state) {
  TL_ASSIGN_OR_RETURN(state.view.spec, ReadSpec(tensor));
  state.readonly = options.mode != Mode::kReadWrite;
  state.byte_offset = tensor.byte_offset();
  state.copied = link.copied();
  if (state.lease != nullptr) {
    TL_RETURN_IF_ERROR(state.lease->Map(
        state.readonly ? Access::kRead : Access::kReadWrite, patience));
  }
  const Tensor view = TensorState::Wrap(std::move(state));
  if (options.device.has_value() && *options.device != view.device()) {
    return view.To(*options.device);
  }
  return options.mode == Mode::kCopy ? view.Copy() : view;
}

absl::StatusOr<Value> OpenValue(Link& link,
                                const std::shared_ptr<Connection>& connection,
                                v1::Value& value, const GetOptions& options) {
  // Every hold has its owner before anything else can fail.
  absl::InlinedVector<std::shared_ptr<Lease>, 1> leases;
  for (const v1::Tensor& tensor : value.tensors()) {
    leases.push_back(tensor.has_block()
                         ? std::make_shared<Lease>(
                               connection, tensor.block(),
                               value.writable() ? Lease::State::kMutable
                                                : Lease::State::kImmutable)
                         : nullptr);
  }
  if (!value.bundle() && leases.size() == 1) {
    return OpenTensor(link, value.tensors(0), options, link.PatienceFor(),
                      {.lease = std::move(leases[0]),
                       .ref = std::move(*value.mutable_ref()),
                       .meta = std::move(*value.mutable_meta())});
  }
  std::vector<Bundle::Member> members;
  members.reserve(leases.size());
  for (const v1::Tensor& tensor : value.tensors()) {
    TL_ASSIGN_OR_RETURN(
        Tensor member,
        OpenTensor(link, tensor, options, link.PatienceFor(),
                   {.lease = std::move(leases[members.size()])}));
    members.emplace_back(tensor.name(), std::move(member));
  }
  return Bundle(std::move(members), value.ref(), value.meta());
}

}  // namespace

absl::StatusOr<Value> Fetch(Link& link, std::string_view key,
                            const GetOptions& options, bool take) {
  TL_RETURN_IF_ERROR(CheckKey(key));
  v1::ClientFrame frame;
  v1::GetRequest& request = *frame.mutable_get();
  request.set_key(key);
  if (!options.newer_than.empty()) {
    const absl::Status status = ParseRef(options.newer_than).status();
    if (!status.ok()) return WithContext(status, "newer_than");
    request.set_newer_than(options.newer_than);
  }
  request.set_timeout(absl::ToDoubleSeconds(options.timeout));
  TL_RETURN_IF_ERROR(ReadSeconds("timeout", request.timeout()).status());
  request.set_take(take);
  request.set_for_writing(options.mode == Mode::kReadWrite);

  TL_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                      link.Connect());
  TL_ASSIGN_OR_RETURN(Reply reply,
                      link.Call(*connection, frame, options.timeout));
  absl::StatusOr<Value> value = OpenValue(
      link, connection, *reply.frame.mutable_get()->mutable_value(), options);
  if (take && value.ok()) connection->wire().ConfirmTake(frame.id());
  if (take && !value.ok()) connection->wire().UndoTake(frame.id());
  return value;
}

}  // namespace tensorlend::internal
