#include "client/lease.h"

#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/btree_set.h"
#include "client/connection.h"
#include "client/fork_lock.h"
#include "client/reaper.h"
#include "common/fork_generation.h"
#include "common/status.h"

namespace tensorlend::internal {
namespace {

// Leases by address. Two blocks that are both held never overlap. Guarded by
// ForkLock().
using Index = absl::btree_set<std::pair<const std::byte*, Lease*>>;

// Every mapped lease, by its read-only address.
Index& ByAddress() {
  static absl::NoDestructor<Index> leases;
  return *leases;
}

// Those that can write pinned memory, by their writable address.
Index& PinnedBuffers() {
  static absl::NoDestructor<Index> leases;
  return *leases;
}

}  // namespace

Lease::Lease(std::shared_ptr<Connection> connection, const v1::Block& block,
             State state)
    : connection_(std::move(connection)),
      block_id_(block.id()),
      segment_id_(block.segment_id()),
      offset_(block.offset()),
      size_(block.size()),
      state_(state),
      fork_generation_(ForkGeneration()) {
  connection_->AddHold();
}

Lease::~Lease() {
  if (segment_ == nullptr) {
    connection_->DropHold(block_id_);
    return;
  }
  {
    const auto lock = ForkLock();
    ByAddress().erase({data(Access::kRead), this});
    if (writable_ != nullptr)
      PinnedBuffers().erase({data(Access::kReadWrite), this});
  }
  in_use()->EndUse().IgnoreError();
  const bool inherited = fork_generation_ != ForkGeneration();
  if (inherited && device().type == DeviceType::kCuda) {
    connection_->ForgetHold();
    return;
  }
  Fence fence;
  if (GpuReaches(device()) && use_ == Use::kAnyStream) fence.device = device();
  for (auto& [stream, mark] : marks_) {
    if (!inherited) fence.marks.push_back(std::move(mark));
  }
  auto release = [connection = std::move(connection_), id = block_id_,
                  segment = std::move(segment_)]() mutable {
    segment.reset();  // First, so that retiring the segment unmaps it.
    connection->DropHold(id);
  };
  if (fence.device.has_value() || !fence.marks.empty()) {
    Reap(std::move(fence), std::move(release));
  } else {
    release();
  }
}

absl::Status Lease::Map(Access access, Device as, const Patience& patience) {
  TL_ASSIGN_OR_RETURN(std::shared_ptr<Segment> segment,
                      connection_->wire().OpenSegment(segment_id_, patience));
  if (access == Access::kReadWrite) {
    TL_ASSIGN_OR_RETURN(writable_, segment->Map(access));
  }
  TL_ASSIGN_OR_RETURN(readable_, segment->Map(Access::kRead));
  TL_RETURN_IF_ERROR(in_use()->BeginUse(as));
  used_as_ = as;
  segment_ = std::move(segment);
  const auto lock = ForkLock();
  ByAddress().emplace(data(Access::kRead), this);
  if (writable_ != nullptr && device().type == DeviceType::kCudaHost) {
    PinnedBuffers().emplace(data(Access::kReadWrite), this);
  }
  return absl::OkStatus();
}

Device Lease::device() const { return segment_->device(); }

absl::Status Lease::ReleaseAfter(Stream stream) {
  if (!GpuReaches(device())) return absl::OkStatus();
  TL_ASSIGN_OR_RETURN(std::unique_ptr<StreamMark> mark,
                      StreamMark::Record(device(), stream));
  // The mark that this one replaces is destroyed after the lock is released.
  const auto lock = ForkLock();
  marks_[{stream, std::this_thread::get_id()}].swap(mark);
  use_ = Use::kMarked;
  return absl::OkStatus();
}

absl::Status Lease::Flush() {
  if (used_as_.type == DeviceType::kCudaHost &&
      fork_generation_ == ForkGeneration()) {
    return readable_->BeginUse(used_as_);
  }
  TL_RETURN_IF_ERROR(in_use()->EndUse());
  return in_use()->BeginUse(Device{});
}

std::byte* Lease::data(Access access) const {
  return (access == Access::kRead ? readable_ : writable_)->data() + offset_;
}

bool Lease::IsPinnedBuffer(const std::byte* data) {
  if (data == nullptr) return false;
  const auto lock = ForkLock();
  auto next = PinnedBuffers().lower_bound({data + 1, nullptr});
  if (next == PinnedBuffers().begin()) return false;
  const auto [begin, lease] = *--next;
  return data < begin + lease->size_;
}

std::shared_ptr<Lease> Lease::Covering(const std::byte* data, uint64_t size) {
  if (size == 0) return nullptr;
  const auto lock = ForkLock();
  auto next = ByAddress().lower_bound({data + 1, nullptr});
  while (next != ByAddress().begin()) {
    const auto [begin, lease] = *--next;
    if (data + size > begin + lease->size_) break;
    // This one may be dying, while another holds the same block.
    if (auto alive = lease->weak_from_this().lock()) return alive;
  }
  return nullptr;
}

}  // namespace tensorlend::internal
