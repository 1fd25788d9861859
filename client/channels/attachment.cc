#include "client/channels/attachment.h"

#include <sys/eventfd.h>

#include "absl/strings/str_format.h"
#include "common/channels/errors.h"
#include "common/channels/options.h"
#include "common/status.h"
#include "common/text.h"

namespace tensorlend::internal {

Attachment::~Attachment() {
  Detach({}).IgnoreError();
  connection_->wire().Unwatch(on_loss_);
}

absl::StatusOr<v1::AttachResponse> Attachment::Attach(
    const v1::AttachRequest& request) {
  if (connection_->ring_version() != kRingVersion) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "This client's channels are version %d, and the daemon's version %d. "
        "Use the same release for both.",
        kRingVersion, connection_->ring_version()));
  }
  channel_ = ChannelOf(request);
  v1::ClientFrame frame;
  *frame.mutable_attach() = request;
  TL_ASSIGN_OR_RETURN(Reply reply, CallBriefly(*connection_, frame));
  v1::AttachResponse response = reply.frame.attach();
  id_ = response.endpoint();
  TL_ASSIGN_OR_RETURN(board_memory_,
                      MapControl(std::move(reply), sizeof(Board)));
  board_ = reinterpret_cast<Board*>(board_memory_->data());
  return response;
}

void Attachment::Listen(Bell& bell, std::shared_ptr<const void> memory) {
  bell_memory_ = std::move(memory);
  bell_ = &bell;
  connection_->wire().Watch(on_loss_);
}

absl::Status Attachment::WhyUnusable() const {
  if (closed_ || link_->closed()) return EndIsClosed(channel_);
  if (!connection_->wire().alive()) {
    return absl::UnavailableError(absl::StrFormat(
        "The connection to the daemon was lost, and with it the undelivered "
        "messages on %s. The next call reconnects.",
        Quote(channel_)));
  }
  return absl::NotFoundError(absl::StrFormat(
      "The channel %s, or this receiver's group, has been deleted.",
      Quote(channel_)));
}

absl::Status Attachment::Detach(Ending ending) {
  {
    const std::scoped_lock lock(mutex_);
    if (closed_.exchange(true) || id_ == 0) return absl::OkStatus();
  }
  if (bell_ != nullptr) RingSelf();
  {
    // So that views do not keep this endpoint's place in the channel.
    const auto lock = ForkLock();
    Lease::ConvertAll(*connection_, id_);
  }
  v1::ClientFrame request;
  request.mutable_close_endpoint()->set_endpoint(id_);
  request.mutable_close_endpoint()->set_finish(ending.finish);
  if (ending.wait) {
    return connection_->wire()
        .Call(request, Uninterrupted(absl::Seconds(ending.finish ? 10 : 1)))
        .status();
  }
  connection_->wire().SendUnanswered(request);
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> Attachment::OpenBell(uint64_t endpoint) {
  v1::ClientFrame request;
  request.mutable_open_control()->set_bell_of(endpoint);
  TL_ASSIGN_OR_RETURN(Reply reply, CallBriefly(*connection_, request));
  if (reply.fd.valid()) return std::move(reply.fd);
  return absl::ResourceExhaustedError(
      "Cannot wait on the channel: this process has too many open files.");
}

absl::StatusOr<int> Attachment::EventFd() {
  if (const int fd = event_fd_; fd >= 0) return fd;
  const std::scoped_lock lock(bells_mutex_);
  if (!own_fd_.valid()) {
    absl::StatusOr<UniqueFd> fd = OpenBell(id_);
    TL_RETURN_IF_ERROR(Check());
    TL_ASSIGN_OR_RETURN(own_fd_, std::move(fd));
  }
  return event_fd_ = own_fd_.get();
}

void Attachment::RingSelf() {
  // Whatever the bell says: it may have been overwritten, or passed on.
  Hardware::BumpAndWake(bell_->sleepers);
  if (const int fd = event_fd_; fd >= 0) eventfd_write(fd, 1);
}

bool Attachment::Signal(Bell& other) {
  const std::scoped_lock lock(bells_mutex_);
  OpenedBell& opened = others_[&other];
  if (const uint64_t endpoint = other.endpoint; opened.endpoint != endpoint) {
    absl::StatusOr<UniqueFd> fd = OpenBell(endpoint);
    if (!fd.ok() && !IsNotFound(fd.status())) return false;
    opened = {endpoint, std::move(fd).value_or(UniqueFd())};
  }
  if (opened.fd.valid()) eventfd_write(opened.fd.get(), 1);
  return true;
}

void Attachment::WakeReceivers(const Ring& ring) {
  for (uint32_t member = 0, end = ring.census.members(); member < end;
       ++member) {
    Wake(board_->bells[member]);
  }
}

void Attachment::Forget(Bell& other) {
  const std::scoped_lock lock(bells_mutex_);
  others_.erase(&other);
}

}  // namespace tensorlend::internal
