#include "client/publish.h"

#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/reaper.h"
#include "common/backends.h"
#include "common/copier.h"
#include "common/cuda/identity.h"
#include "common/messages.h"
#include "common/status.h"

namespace tensorlend::internal {
namespace {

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
    // Another framework's wrapper around one of our read-only views? With
    // legacy CUDA IPC, a writable buffer has such an address too.
    lease = Lease::Covering(source.data, source.spec.nbytes);
    if (lease == nullptr || wanted != Lease::State::kImmutable ||
        (lease->state() != wanted && !HostReaches(lease->device())) ||
        (lease->device() != item.stored.device &&
         item.stored.device != Device{})) {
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

// Gives each item that has no block a new one, and copies its bytes there. On
// return, no GPU work is still writing any item's block.
absl::Status CopyIn(Link& link, const std::shared_ptr<Connection>& connection,
                    const PutOptions& options, std::vector<Item>& items) {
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
  std::vector<std::shared_ptr<Lease>> leases;
  if (!specs.empty()) {
    TL_ASSIGN_OR_RETURN(leases,
                        Allocate(link, connection, specs, options.timeout));
  }

  // Only finished data is published.
  Copier copier(options.stream);
  for (const Item& item : items) {
    // A wrapper of an immutable view has no lease of its own.
    const bool finished = item.lease != nullptr &&
                          item.lease->state() == Lease::State::kImmutable;
    if (finished) continue;
    if (item.state->MayBeUnfinished()) {
      TL_RETURN_IF_ERROR(copier.AwaitProducers(item.state->memory_device()));
    } else if (options.stream.has_value() && item.state->lease == nullptr &&
               item.source.spec.device == Device{}) {
      // Frameworks call pinned memory "cpu", and the stream may be filling it.
      TL_RETURN_IF_ERROR(copier.AwaitProducers({DeviceType::kCudaHost}));
    }
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    TL_RETURN_IF_ERROR(copier.Add(*sources[i], specs[i].device,
                                  leases[i]->data(Access::kReadWrite)));
  }
  TL_RETURN_IF_ERROR(copier.Finish());
  link.origin()->copied_bytes += copier.copied_bytes();
  for (const auto& [item, index] : placed) item->lease = leases[index];
  return absl::OkStatus();
}

// Fills in all of `request` but the blocks.
absl::StatusOr<std::vector<Item>> Describe(const Value& value,
                                           const PutOptions& options,
                                           v1::PutRequest& request) {
  WritePutOptions(options, request);

  std::vector<Item> items;
  const auto add = [&](std::string_view name, const Tensor& tensor) {
    Item& item = items.emplace_back();
    item.state = &TensorState::Of(tensor);
    item.source = item.state->CurrentView();
    item.stored = item.source.spec;
    // That a private array is pinned is its own process's business.
    const bool pinned = tensor.device().type == DeviceType::kCudaHost &&
                        item.state->origin == nullptr;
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
  for (const Item& item : items) {
    TL_RETURN_IF_ERROR(CheckVisible(item.stored.device));
  }
  TL_RETURN_IF_ERROR(CheckPut(request));
  return items;
}

absl::Status WriteBlocks(const std::vector<Item>& items,
                         v1::PutRequest& request) {
  int index = 0;
  for (const Item& item : items) {
    v1::Tensor& tensor = *request.mutable_tensors(index++);
    if (item.lease == nullptr) continue;
    if (item.lease->state() != Lease::State::kImmutable) {
      TL_RETURN_IF_ERROR(item.lease->Flush());
    }
    tensor.mutable_block()->set_id(item.lease->block_id());
    tensor.set_byte_offset(item.byte_offset);
    tensor.set_holder(item.lease->connection().session());
  }
  return absl::OkStatus();
}

// Records that the fresh blocks are published, unless the daemon refused the
// call. One that was given up on may yet be carried out.
void Seal(const std::vector<Item>& items, Lease::State state,
          const absl::Status& outcome) {
  if (IsInvalidArgument(outcome) || IsResourceExhausted(outcome) ||
      IsNotFound(outcome) || IsPermissionDenied(outcome) ||
      IsFailedPrecondition(outcome)) {
    return;
  }
  for (const Item& item : items) {
    if (item.lease != nullptr && item.lease->state() == Lease::State::kFresh) {
      item.lease->set_state(state);
    }
  }
}

// Gets to the daemon the releases that this process has yet to send: those on
// other connections, and those that wait for the GPU.
absl::Status FlushReleases(
    Link& link, const std::vector<std::shared_ptr<Connection>>& others) {
  TL_RETURN_IF_ERROR(DrainReaper(link.PatienceFor()));
  for (const std::shared_ptr<Connection>& other : others) {
    v1::ClientFrame request;  // Any request would do, and any answer.
    request.mutable_list()->set_page_size(1);
    const absl::Status status = link.Call(*other, request).status();
    if (!IsUnavailable(status) && !IsFailedPrecondition(status)) {
      TL_RETURN_IF_ERROR(status);
    }
  }
  return absl::OkStatus();
}

}  // namespace

void WritePutOptions(const PutOptions& options, v1::PutRequest& request) {
  request.set_name(options.name);
  request.set_meta(options.meta);
  if (options.ttl.has_value()) {
    request.set_ttl(absl::ToDoubleSeconds(*options.ttl));
  }
  request.set_scoped(options.scoped);
  request.set_linger(absl::ToDoubleSeconds(options.linger));
  request.set_writable(options.is_mutable);
  request.set_timeout(absl::ToDoubleSeconds(options.timeout));
}

absl::Status CheckVisible(Device device) {
  return device.type == DeviceType::kCuda ? GpuUuid(device.index).status()
                                          : absl::OkStatus();
}

absl::StatusOr<std::vector<std::shared_ptr<Lease>>> Allocate(
    Link& link, const std::shared_ptr<Connection>& connection,
    const std::vector<Spec>& specs, absl::Duration timeout) {
  v1::ClientFrame frame;
  v1::AllocateRequest& request = *frame.mutable_allocate();
  request.set_timeout(absl::ToDoubleSeconds(timeout));
  double total = 0;
  for (const Spec& spec : specs) {
    TL_RETURN_IF_ERROR(CheckVisible(spec.device));
    WriteSpec(spec, *request.add_tensors());
    total += static_cast<double>(spec.nbytes);
  }
  const absl::Duration commit = TimeToMove(total);
  const bool reaping = ReaperIsBusy();
  absl::StatusOr<Reply> reply = link.Call(*connection, frame, timeout + commit);
  if (IsResourceExhausted(reply.status())) {
    if (const auto others = connection->Siblings();
        reaping || !others.empty()) {
      TL_RETURN_IF_ERROR(FlushReleases(link, others));
      v1::ClientFrame again;  // Without the releases that rode on the first.
      *again.mutable_allocate() = request;
      again.mutable_allocate()->set_timeout(0);
      reply = link.Call(*connection, again, commit);
    }
  }
  TL_RETURN_IF_ERROR(reply.status());
  // Every hold has its owner before anything else can fail.
  std::vector<std::shared_ptr<Lease>> leases;
  leases.reserve(specs.size());
  for (const v1::Block& block : reply->frame.allocate().blocks()) {
    leases.push_back(
        block.id() == 0
            ? nullptr
            : std::make_shared<Lease>(connection, block, Lease::State::kFresh));
  }
  for (size_t i = 0; i < leases.size(); ++i) {
    if (leases[i] == nullptr) continue;
    TL_RETURN_IF_ERROR(leases[i]->Map(Access::kReadWrite, specs[i].device,
                                      link.PatienceFor()));
  }
  return leases;
}

absl::StatusOr<std::string> Publish(Link& link, const Value& value,
                                    const PutOptions& options) {
  v1::ClientFrame frame;
  v1::PutRequest& request = *frame.mutable_put();
  TL_ASSIGN_OR_RETURN(std::vector<Item> items,
                      Describe(value, options, request));
  TL_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection,
                      link.Connect());
  const Lease::State state =
      options.is_mutable ? Lease::State::kMutable : Lease::State::kImmutable;
  for (Item& item : items) {
    TL_RETURN_IF_ERROR(FindInPlace(link, *connection, state, item));
  }
  TL_RETURN_IF_ERROR(CopyIn(link, connection, options, items));
  TL_RETURN_IF_ERROR(WriteBlocks(items, request));
  absl::StatusOr<Reply> reply = link.Call(*connection, frame);
  Seal(items, state, reply.status());
  TL_RETURN_IF_ERROR(reply.status());
  return std::move(*reply->frame.mutable_put()->mutable_ref());
}

absl::StatusOr<Reply> SubmitRun(Link& link,
                                const std::shared_ptr<Connection>& connection,
                                const Value& inputs, absl::Duration timeout,
                                v1::ClientFrame& frame) {
  const PutOptions options;
  v1::PutRequest described;
  TL_ASSIGN_OR_RETURN(std::vector<Item> items,
                      Describe(inputs, options, described));
  for (Item& item : items) {
    // A run reads a mutable value where it is, too.
    const Lease* lease = item.state->lease.get();
    const bool is_mutable =
        lease != nullptr && lease->state() == Lease::State::kMutable;
    TL_RETURN_IF_ERROR(FindInPlace(
        link, *connection,
        is_mutable ? Lease::State::kMutable : Lease::State::kImmutable, item));
  }
  TL_RETURN_IF_ERROR(CopyIn(link, connection, options, items));
  TL_RETURN_IF_ERROR(WriteBlocks(items, described));
  frame.mutable_run()->mutable_inputs()->Swap(described.mutable_tensors());
  absl::StatusOr<Reply> reply = link.Call(*connection, frame, timeout);
  Seal(items, Lease::State::kImmutable, reply.status());
  return reply;
}

}  // namespace tensorlend::internal
