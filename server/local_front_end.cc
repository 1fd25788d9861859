#include "server/local_front_end.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "absl/log/log.h"
#include "common/status.h"
#include "common/text.h"

namespace tensorlend::internal {

absl::StatusOr<std::unique_ptr<LocalFrontEnd>> LocalFrontEnd::Start(
    EventLoop& loop, Handlers& handlers, const Address& address) {
  UniqueFd listener(
      socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const sockaddr_un name = address.local_sockaddr();
  if (!listener.valid() ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&name),
           sizeof(name)) != 0 ||
      listen(listener.get(), kMaxSessions) != 0) {
    const int error = errno;
    return absl::ErrnoToStatus(
        error, "Cannot listen on " + Quote(address.local_path()));
  }
  std::unique_ptr<LocalFrontEnd> front_end(
      new LocalFrontEnd(loop, handlers, std::move(listener)));
  TL_RETURN_IF_ERROR(front_end->WatchListener());
  return front_end;
}

LocalFrontEnd::LocalFrontEnd(EventLoop& loop, Handlers& handlers,
                             UniqueFd listener)
    : loop_(loop), handlers_(handlers), listener_(std::move(listener)) {
  handlers_.set_on_retire([this](uint64_t segment_id) {
    for (const auto& [key, connection] : connections_) {
      connection->OnRetired(segment_id);
    }
  });
}

LocalFrontEnd::~LocalFrontEnd() {
  handlers_.set_on_retire(nullptr);
  loop_.Cancel(resume_timer_);
  loop_.Unwatch(listener_.get());
}

absl::Status LocalFrontEnd::WatchListener() {
  return loop_.Watch(listener_.get(), EPOLLIN,
                     [this](uint32_t /*events*/) { Accept(); });
}

void LocalFrontEnd::Accept() {
  UniqueFd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (socket.valid()) return Adopt(std::move(socket), 0);
  if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) return;
  // Probably out of descriptors. The listener stays ready, so do not spin.
  PLOG_EVERY_N_SEC(WARNING, 10) << "Cannot accept a client";
  loop_.Unwatch(listener_.get());
  resume_timer_ = loop_.At(Now() + absl::Milliseconds(50), [this] {
    if (!WatchListener().ok()) Accept();
  });
}

void LocalFrontEnd::Adopt(UniqueFd socket, SessionId session) {
  auto connection = std::make_unique<LocalConnection>(
      loop_, handlers_, *this, std::move(socket), session);
  if (connection->Start().ok()) {
    LocalConnection* key = connection.get();
    connections_[key] = std::move(connection);
  } else if (session != 0) {
    // With no socket, nothing can say when the child's views are gone.
    LOG_EVERY_N_SEC(WARNING, 10)
        << "A forked client's socket was lost, probably for lack of "
           "descriptors. Its memory stays held until the daemon stops.";
  }
}

void LocalFrontEnd::Drop(LocalConnection& connection) {
  connections_.erase(&connection);
}

}  // namespace tensorlend::internal
