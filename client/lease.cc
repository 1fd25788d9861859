#include "client/lease.h"

#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/btree_set.h"
#include "client/connection.h"
#include "client/fork_lock.h"
#include "common/status.h"

namespace tensorlend::internal {
namespace {

// Every mapped lease, by its read-only address. Two blocks that are both held
// never overlap. Guarded by ForkLock().
absl::btree_set<std::pair<const std::byte*, Lease*>>& ByAddress() {
  static absl::NoDestructor<
      absl::btree_set<std::pair<const std::byte*, Lease*>>>
      leases;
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
      state_(state) {
  connection_->AddHold();
}

Lease::~Lease() {
  if (readable_ != nullptr) {
    const auto lock = ForkLock();
    ByAddress().erase({data(Access::kRead), this});
  }
  connection_->DropHold(block_id_);
}

absl::Status Lease::Map(Access access, const Patience& patience) {
  Wire& wire = connection_->wire();
  if (access == Access::kReadWrite) {
    TL_ASSIGN_OR_RETURN(writable_, wire.Map(segment_id_, access, patience));
  }
  TL_ASSIGN_OR_RETURN(readable_,
                      wire.Map(segment_id_, Access::kRead, patience));
  const auto lock = ForkLock();
  ByAddress().emplace(data(Access::kRead), this);
  return absl::OkStatus();
}

std::byte* Lease::data(Access access) const {
  return (access == Access::kRead ? readable_ : writable_)->data() + offset_;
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
