#ifndef TENSORLEND_CLIENT_CHANNELS_OUTBOUND_H_
#define TENSORLEND_CLIENT_CHANNELS_OUTBOUND_H_

#include <memory>
#include <optional>

#include "client/channels/attachment.h"
#include "client/channels/stock.h"
#include "client/placement.h"

namespace tensorlend::internal {

// What is sent beside a value, or in place of one.
struct Enclosures {
  const absl::Status* error = nullptr;
  Seq reply_to = 0;
  // Makes the message a request. Runs just before it is published, under a
  // lock.
  const absl::FunctionRef<void(RingEntry)>* on_request = nullptr;
};

// A sender's end of its ring.
class Outbound : public Attachment {
 public:
  Outbound(std::shared_ptr<Link> link, std::shared_ptr<Connection> connection,
           const SenderOptions& options)
      : Attachment(std::move(link), std::move(connection), options.spin),
        device_(options.device) {}

  // Must succeed before any other call.
  absl::Status Open(const v1::AttachRequest& request);

  absl::StatusOr<Tensor> Empty(Spec spec, absl::Duration timeout);
  // `value` is null if there is an error to send.
  absl::Status Send(const Value* value, const SendOptions& options,
                    Deadline& deadline, const Enclosures& enclosures = {});

 protected:
  Ring& ring() const { return port_->ring(); }

 private:
  // A message that is ready to publish.
  struct Parcel {
    // Holds in this ring, on each part. The first is the lead.
    absl::InlinedVector<std::shared_ptr<Lease>, 1> parts;
    ManifestBytes description;
    bool admitted = false;
  };
  using Items = absl::InlinedVector<Item, 1>;

  bool IsOwnBuffer(const Lease* lease) const {
    return lease != nullptr && lease->port() == port_.get() &&
           lease->state() == Lease::State::kFresh;
  }
  absl::StatusOr<std::shared_ptr<Lease>> TakeBlock(Device device, uint64_t size,
                                                   Deadline& deadline);
  absl::StatusOr<Stock::Taken> Restock(Device device, uint64_t size,
                                       Deadline& deadline);
  absl::StatusOr<bool> HasRoom(uint32_t count = 1);
  // A send copies or pins nothing until there is room for it, counting the
  // others that are under way. Otherwise a burst would fill the memory with
  // messages that cannot go, and leave none for replies.
  absl::StatusOr<bool> Admit();
  void Dismiss();

  // The steps of a send.
  absl::Status Place(Items& items, const SendOptions& options,
                     Deadline& deadline, Parcel& parcel);
  absl::Status House(absl::Span<Item* const> homeless, Deadline& deadline);
  absl::Status Gather(const Items& items, Manifest& manifest, Parcel& parcel);
  absl::Status PinForeign(Parcel& parcel);
  absl::Status Seal(Manifest& manifest, Parcel& parcel, Deadline& deadline);
  // Returns false if there is no room, and Aborted if another thread has just
  // published one of the buffers.
  absl::StatusOr<bool> Publish(absl::Span<const std::shared_ptr<Lease>> parts,
                               const ManifestBytes& description,
                               const Enclosures& enclosures);
  // All of those at once, for a CPU buffer of this sender's, if there is room.
  bool TrySendBuffer(const TensorState& buffer, std::string_view meta,
                     const Enclosures& enclosures);

  const std::optional<Device> device_;
  std::shared_ptr<Port> port_;
  std::optional<RingWriter> writer_;
  std::optional<Stock> stock_;
  uint32_t admitted_ = 0;
  bool turned_away_ = false;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_CHANNELS_OUTBOUND_H_
