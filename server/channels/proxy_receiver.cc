#include <algorithm>
#include <ranges>
#include <utility>

#include "common/status.h"
#include "server/channels/proxy.h"

namespace tensorlend::internal {

bool ProxyReceiver::HasNext(const Endpoint& sender, uint32_t lane) {
  const Ring& ring = sender.outlet->ring();
  if (ring.HasNext(lane)) return true;
  if (ring.HasCursorMoved(lane, sources_[sender.id].cursor)) sender.Ring();
  return false;
}

std::optional<Ticket> ProxyReceiver::FindOffer(const Endpoint& sender,
                                               uint32_t lane) {
  const Ring& ring = sender.outlet->ring();
  const uint64_t offers = ring.lanes[lane].offers;
  Source& source = sources_[sender.id];
  if (offers == source.offers) return std::nullopt;
  std::optional<Ticket> offer = ring.FindOffer(sender.outlet->census(), lane);
  if (!offer.has_value()) source.offers = offers;
  return offer;
}

std::optional<Ticket> ProxyReceiver::ClaimFrom(const Endpoint& sender,
                                               const Endpoint& self) {
  Ring& ring = sender.outlet->ring();
  // Each failure is another member's success, unless the ring is overwritten.
  for (uint32_t tries = 0; tries < Ring::kMembers; ++tries) {
    std::optional<Ticket> offer = FindOffer(sender, self.lane);
    if (!offer.has_value()) break;
    if (ring.Amend(self.lane, *offer, self.member, Claim::kAck)) return offer;
  }
  if (!HasNext(sender, self.lane)) return std::nullopt;
  std::optional<Ticket> next = ring.ClaimNext(self.lane, self.member);
  sender.Ring();
  return next;
}

absl::StatusOr<std::optional<ProxyReceiver::Claimed>>
ProxyReceiver::ClaimAny() {
  TL_ASSIGN_OR_RETURN(const Channels::Found found, Find());
  const Endpoint& self = found.endpoint;
  const auto& senders = found.channel.senders();
  if (sources_.size() > senders.size()) {
    std::erase_if(sources_, [&](const auto& old) {
      return !senders.contains(old.first);
    });
  }
  // In turn, so that no sender starves another.
  auto next = senders.upper_bound(last_source_);
  for (size_t tried = 0; tried < senders.size(); ++tried, ++next) {
    if (next == senders.end()) next = senders.begin();
    const Endpoint& sender = next->second;
    std::optional<Ticket> ticket = ClaimFrom(sender, self);
    if (!ticket.has_value()) continue;
    last_source_ = sender.id;
    ticket->skipped += std::exchange(sources_[sender.id].skipped, 0);
    Letter letter;
    letter.error.Update(
        ReadLetter(*sender.outlet, self.row(), *ticket, letter));
    if (letter.is_request) {
      sender.outlet->ring().Amend(self.lane, *ticket, self.member,
                                  Claim::kAck | Claim::kReply);
    }
    return Claimed{{sender.id, *ticket}, sender.name, std::move(letter)};
  }
  return std::nullopt;
}

absl::StatusOr<bool> ProxyReceiver::HasMessage() {
  TL_ASSIGN_OR_RETURN(const Channels::Found found, Find());
  const uint32_t lane = found.endpoint.lane;
  return std::ranges::any_of(
      std::views::values(found.channel.senders()), [&](const Endpoint& sender) {
        return HasNext(sender, lane) || FindOffer(sender, lane).has_value();
      });
}

bool ProxyReceiver::Ended(uint32_t senders) const {
  const absl::StatusOr<Channels::Found> found = Find();
  return found.ok() && found->channel.board().Ended(std::max(senders, 1U));
}

absl::Status ProxyReceiver::CheckRings() const {
  TL_ASSIGN_OR_RETURN(const Channels::Found found, Find());
  for (const auto& [id, sender] : found.channel.senders()) {
    if (!sender.outlet->ring().IsSound(found.endpoint.lane)) {
      return DamagedRing();
    }
  }
  return absl::OkStatus();
}

void ProxyReceiver::WithRing(
    const Receipt& receipt,
    absl::FunctionRef<void(const Channels::Found&, Ring&)> use) const {
  const absl::StatusOr<Channels::Found> found = Find();
  if (!found.ok()) return;
  const auto& senders = found->channel.senders();
  const auto sender = senders.find(receipt.sender);
  if (sender != senders.end()) use(*found, sender->second.outlet->ring());
}

void ProxyReceiver::Discharge(const Receipt& receipt, uint32_t duties) {
  WithRing(receipt, [&](const Channels::Found& self, Ring& ring) {
    ring.Discharge(self.endpoint.lane, receipt.ticket, duties);
  });
}

void ProxyReceiver::Return(const Receipt& receipt) {
  WithRing(receipt, [&](const Channels::Found& self, Ring& ring) {
    ring.Return(self.endpoint.lane, receipt.ticket);
    sources_[receipt.sender].skipped += receipt.ticket.skipped;
    self.channel.RingBoard();
  });
}

bool ProxyReceiver::IsAwaited(const Receipt& request) const {
  bool awaited = false;
  WithRing(request, [&](const Channels::Found& /*self*/, Ring& ring) {
    awaited = ring.descriptions[request.ticket.slot].abandoned !=
              request.ticket.claim.seq;
  });
  return awaited;
}

}  // namespace tensorlend::internal
