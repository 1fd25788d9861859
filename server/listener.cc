#include "server/listener.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cerrno>

#include "absl/log/log.h"
#include "common/address.h"
#include "common/bounds.h"
#include "common/status.h"
#include "common/text.h"

namespace tensorlend::internal {

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(
    EventLoop& loop, const std::string& path, OnAccept on_accept) {
  const std::string failure = "Cannot listen on " + Quote(path);
  const sockaddr_un name = SocketName(path);
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() ||
      bind(fd.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) !=
          0 ||
      listen(fd.get(), kMaxSessions) != 0) {
    return absl::ErrnoToStatus(errno, failure);
  }
  std::unique_ptr<Listener> listener(
      new Listener(loop, std::move(fd), std::move(on_accept)));
  TL_RETURN_IF_ERROR(listener->Watch());
  return listener;
}

Listener::~Listener() {
  loop_.Cancel(resume_timer_);
  loop_.Unwatch(socket_.get());
}

absl::Status Listener::Watch() {
  return loop_.Watch(socket_.get(), EPOLLIN,
                     [this](uint32_t /*events*/) { Accept(); });
}

void Listener::Accept() {
  UniqueFd client(
      accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (client.valid()) return on_accept_(std::move(client));
  if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) return;
  // Probably out of descriptors. The socket stays ready, so do not spin.
  PLOG_EVERY_N_SEC(WARNING, 10) << "Cannot accept a client";
  Pause();
}

void Listener::Pause() {
  loop_.Unwatch(socket_.get());
  resume_timer_ = loop_.At(Now() + absl::Milliseconds(50), [this] {
    if (!Watch().ok()) Pause();
  });
}

}  // namespace tensorlend::internal
