#include "client/publish.h"

#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/backends.h"
#include "common/messages.h"
#include "common/status.h"

namespace tensorlend::internal {
namespace {

// Committing fresh pages takes the daemon time, even when there is room.
constexpr double kSlowestCommitBytesPerSecond = 100e6;

// One tensor of a put, and the block that has, or will have, its bytes.
struct Item {
  const TensorState* state = nullptr;
  View source;
  Spec stored;
  std::shared_ptr<Lease> lease;
  uint64_t byte_offset = 0;
};

// Sets `item.lease` if the bytes are in the daemon already, and can be
// published where they are.
absl::Status FindInPlace(Link& link, const Connection& connection,
                         Lease::State wanted, Item& item) {
  const View& source = item.source;
  if (!source.compact() || source.spec.device != item.stored.device) {
    return absl::OkStatus();
  }
  std::shared_ptr<Lease> lease = item.state->lease;
  uint64_t offset = item.state->byte_offset;
  if (lease == nullptr) {
    // Another framework's wrapper around one of our read-only views?
    lease = Lease::Covering(source.data, source.spec.nbytes);
    if (lease == nullptr || wanted != Lease::State::kImmutable) {
      return absl::OkStatus();
    }
    offset = source.data - lease->data(Access::kRead);
  }
  Connection& holder = lease->connection();
  if ((lease->state() != wanted && lease->state() != Lease::State::kFresh) ||
      offset % ItemAlignment(source.spec.dtype) != 0 ||
      holder.incarnation() != connection.incarnation() ||
      !holder.wire().alive()) {
    return absl::OkStatus();
  }
  TL_RETURN_IF_ERROR(holder.Greet(link.name(), link.PatienceFor()));
  item.lease = std::move(lease);
  item.byte_offset = offset;
  return absl::OkStatus();
}

// Equal for tensors that would be stored as the same bytes: tied weights.
auto IdentityOf(const View& view) {
  const bool plain = view.compact();
  return std::tuple(view.data, view.spec.nbytes, view.byte_strides,
                    plain ? Dims() : view.spec.shape,
                    plain ? DType::kUInt8 : view.spec.dtype, view.byte_swapped,
                    view.padded);
}

// Gives each item that has no block a new one, and copies its bytes there.
absl::Status CopyIn(Link& link, const std::shared_ptr<Connection>& connection,
                    absl::Duration timeout, std::vector<Item>& items) {
  absl::flat_hash_map<decltype(IdentityOf(View())), size_t> indices;
  std::vector<std::pair<Item*, size_t>> placed;
  std::vector<const View*> sources;
  std::vector<Spec> specs;
  for (Item& item : items) {
    if (item.lease != nullptr || item.stored.nbytes == 0) continue;
    const auto [entry, added] =
        indices.try_emplace(IdentityOf(item.source), specs.size());
    placed.emplace_back(&item, entry->second);
    if (!added) continue;
    sources.push_back(&item.source);
    specs.push_back(item.stored);
  }
  if (specs.empty()) return absl::OkStatus();

  TL_ASSIGN_OR_RETURN(const auto leases,
                      Allocate(link, connection, specs, timeout));
  for (size_t i = 0; i < specs.size(); ++i) {
    TL_RETURN_IF_ERROR(Transfer(*sources[i], specs[i].device,
                                leases[i]->data(Access::kReadWrite)));
    *link.copied() += specs[i].nbytes;
  }
  for (const auto& [item, index] : placed) item->lease = leases[index];
  return absl::OkStatus();
}

// Fills in all of `request` but the blocks.
std::vector<Item> Describe(const Value& value, const PutOptions& options,
                           v1::PutRequest& request) {
  request.set_name(options.name);
  request.set_meta(options.meta);
  if (options.ttl.has_value()) {
    request.set_ttl(absl::ToDoubleSeconds(*options.ttl));
  }
  request.set_scoped(options.scoped);
  request.set_writable(options.is_mutable);
  request.set_timeout(absl::ToDoubleSeconds(options.timeout));

  std::vector<Item> items;
  const auto add = [&](std::string_view name, const Tensor& tensor) {
    Item& item = items.emplace_back();
    item.state = &TensorState::Of(tensor);
    item.source = item.state->CurrentView();
    item.stored = item.source.spec;
    // Pinned memory is a property of the producer's process.
    const bool pinned = tensor.device().type == DeviceType::kCudaHost;
    item.stored.device =
        options.device.value_or(pinned ? Device{} : tensor.device());
    v1::Tensor& out = *request.add_tensors();
    out.set_name(name);
    WriteSpec(item.stored, out);
  };
  if (const auto* bundle = std::get_if<Bundle>(&value)) {
    request.set_bundle(true);
    items.reserve(bundle->size());
    for (const auto& [name, tensor] : *bundle) add(name, tensor);
  } else {
    add("", std::get<Tensor>(value));
  }
  return items;
}

}  // namespace

absl::StatusOr<std::vector<std::shared_ptr<Lease>>> Allocate(
    Link& link, const std::shared_ptr<Connection>& connection,
    const std::vector<Spec>& specs, absl::Duration timeout) {
  v1::ClientFrame frame;
  v1::AllocateRequest& request = *frame.mutable_allocate();
  request.set_timeout(absl::ToDoubleSeconds(timeout));
  double total = 0;
  for (const Spec& spec : specs) {
    WriteSpec(spec, *request.add_tensors());
    total += static_cast<double>(spec.nbytes);
  }
  TL_ASSIGN_OR_RETURN(
      const Reply reply,
      link.Call(*connection, frame,
                timeout + absl::Seconds(total / kSlowestCommitBytesPerSecond)));
  // Every hold has its owner before anything else can fail.
  std::vector<std::shared_ptr<Lease>> leases;
  leases.reserve(specs.size());
  for (const v1::Block& block : reply.frame.allocate().blocks()) {
    leases.push_back(
        block.id() == 0
            ? nullptr
            : std::make_shared<Lease>(connection, block, Lease::State::kFresh));
  }
  for (const std::shared_ptr<Lease>& lease : leases) {
    if (lease == nullptr) continue;
    TL_RETURN_IF_ERROR(lease->Map(Access::kReadWrite, link.PatienceFor()));
  }
  return leases;
}

absl::StatusOr<std::string> Publish(Link& link, const Value& value,
                                    const PutOptions& options) {
  v1::ClientFrame frame;
  v1::PutRequest& request = *frame.mutable_put();
  std::vector<Item> items = Describe(value, options, request);
  TL_RETURN_IF_ERROR(CheckPut(request));
  TL_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                      link.Connect());

  const Lease::State state =
      options.is_mutable ? Lease::State::kMutable : Lease::State::kImmutable;
  for (Item& item : items) {
    TL_RETURN_IF_ERROR(FindInPlace(link, *connection, state, item));
  }
  TL_RETURN_IF_ERROR(CopyIn(link, connection, options.timeout, items));
  int index = 0;
  for (const Item& item : items) {
    v1::Tensor& tensor = *request.mutable_tensors(index++);
    if (item.lease == nullptr) continue;
    tensor.mutable_block()->set_id(item.lease->block_id());
    tensor.set_byte_offset(item.byte_offset);
    tensor.set_holder(item.lease->connection().session());
  }

  absl::StatusOr<Reply> reply = link.Call(*connection, frame);
  const absl::Status& status = reply.status();
  // A put that was given up on may yet be carried out.
  if (!IsInvalidArgument(status) && !IsResourceExhausted(status) &&
      !IsPermissionDenied(status) && !IsFailedPrecondition(status)) {
    for (const Item& item : items) {
      if (item.lease != nullptr) item.lease->set_state(state);
    }
  }
  TL_RETURN_IF_ERROR(status);
  return std::move(*reply->frame.mutable_put()->mutable_ref());
}

}  // namespace tensorlend::internal
