#include "server/channels/proxy.h"

#include <vector>

#include "common/status.h"

namespace tensorlend::internal {

absl::StatusOr<Channels::Found> Proxy::Find() const {
  TL_ASSIGN_OR_RETURN(const Channels::Found found, channels_.Find(id_));
  if (found.endpoint.phase == Endpoint::Phase::kOpen) return found;
  return absl::NotFoundError("The channel, or the group, has been deleted.");
}

absl::StatusOr<std::optional<RingEntry>> ProxySender::TrySend(
    const Parcel& parcel) {
  TL_ASSIGN_OR_RETURN(const Channels::Found self, Find());
  const bool room = writer_.HasRoom();
  if (writer_.saw_damage()) return DamagedRing();
  if (!room) return std::nullopt;
  TL_ASSIGN_OR_RETURN(
      const v1::StockResponse filled,
      channels_.Fill(session(), id(), parcel.blocks(), /*stock=*/false));
  std::vector<uint32_t> slots;
  for (const auto& grant : filled.grants()) slots.push_back(grant.slot());
  Ring& ring = outlet_->ring();
  const uint32_t lead = slots[0];
  Describe(ring.descriptions[lead], parcel.Describe(slots));
  for (const uint32_t slot : slots) writer_.Mark(slot, lead);
  writer_.Publish(lead);
  for (const uint32_t slot : slots) ring.Release(kSenderRow, slot);
  self.channel.RingBoard();
  return RingEntry{writer_.last(), lead};
}

}  // namespace tensorlend::internal
