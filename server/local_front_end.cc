#include "server/local_front_end.h"

#include <utility>

#include "absl/log/log.h"
#include "common/status.h"

namespace tensorlend::internal {

absl::StatusOr<std::unique_ptr<LocalFrontEnd>> LocalFrontEnd::Start(
    EventLoop& loop, Handlers& handlers, UniqueFd listening) {
  std::unique_ptr<LocalFrontEnd> self(new LocalFrontEnd(loop, handlers));
  TL_ASSIGN_OR_RETURN(
      self->listener_,
      Listener::Start(loop, std::move(listening),
                      [front_end = self.get()](UniqueFd socket) {
                        front_end->Adopt(std::move(socket), 0);
                      }));
  return self;
}

LocalFrontEnd::LocalFrontEnd(EventLoop& loop, Handlers& handlers)
    : loop_(loop), handlers_(handlers) {
  handlers_.set_on_retire([this](uint64_t segment_id) {
    for (const auto& [key, connection] : connections_) {
      connection->OnRetired(segment_id);
    }
  });
}

LocalFrontEnd::~LocalFrontEnd() { handlers_.set_on_retire(nullptr); }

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
