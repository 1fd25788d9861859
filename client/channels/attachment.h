#ifndef TENSORLEND_CLIENT_CHANNELS_ATTACHMENT_H_
#define TENSORLEND_CLIENT_CHANNELS_ATTACHMENT_H_

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "client/channels/endpoints.h"
#include "client/channels/port.h"
#include "client/channels/waiting.h"
#include "client/link.h"
#include "common/fork_generation.h"

namespace tensorlend::internal {

// One endpoint, as one daemon knows it, in one process: what senders and
// receivers have in common. Thread-safe. A forked child must leak it.
class Attachment : public Watcher {
 public:
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  // Closes, without waiting.
  ~Attachment() override;

  bool inherited() const { return generation_ != ForkGeneration(); }
  // If not, it is time for another.
  bool attached() const { return !inherited() && connection_->wire().alive(); }

  const Link& link() const override { return *link_; }
  Bell& bell() override { return *bell_; }
  absl::StatusOr<int> EventFd() override;

  // Wakes this process's own waiters.
  void RingSelf();

 protected:
  Attachment(std::shared_ptr<Link> link, std::shared_ptr<Connection> connection,
             std::optional<absl::Duration> spin)
      : link_(std::move(link)),
        connection_(std::move(connection)),
        spinner_(spin) {}

  // Must come first, and be followed by Listen.
  absl::StatusOr<v1::AttachResponse> Attach(const v1::AttachRequest& request);
  // Adopts a bell that `memory` keeps mapped, or else the board does.
  void Listen(Bell& bell, std::shared_ptr<const void> memory = nullptr);

  // Nothing may be claimed or sent unless this has passed under the same lock.
  absl::Status Check() const {
    const bool usable =
        !closed_ && connection_->wire().alive() && bell_->evicted == 0;
    return usable ? absl::OkStatus() : WhyUnusable();
  }
  absl::Status Detach(Ending ending);

  void Wake(Bell& other) {
    other.Ring([&] { return Signal(other); });
  }
  void WakeReceivers(const Ring& ring);
  // For a bell whose memory is about to go.
  void Forget(Bell& other);

  // Calls `attempt` until it returns true. Returns false at the deadline.
  template <typename Attempt>
  absl::StatusOr<bool> Await(Deadline& deadline, const Attempt& attempt) {
    absl::StatusOr<bool> result = attempt();
    if (!result.ok() || *result) return result;
    Watcher* const self = this;
    return Retry({{&self, 1}, &spinner_}, deadline, attempt);
  }

  const std::shared_ptr<Link> link_;
  const std::shared_ptr<Connection> connection_;
  Spinner spinner_;
  std::string channel_;
  uint64_t id_ = 0;
  Board* board_ = nullptr;
  // Never held across a long wait, or while the application's code runs.
  BriefMutex mutex_;

 private:
  struct OpenedBell {
    uint64_t endpoint = 0;
    UniqueFd fd;
  };

  absl::Status WhyUnusable() const;
  absl::StatusOr<UniqueFd> OpenBell(uint64_t endpoint);
  bool Signal(Bell& other);

  const int generation_ = ForkGeneration();
  const std::function<void()> on_loss_ = [this] { RingSelf(); };
  std::unique_ptr<Mapping> board_memory_;
  std::shared_ptr<const void> bell_memory_;
  Bell* bell_ = nullptr;
  std::atomic<bool> closed_ = false;

  std::mutex bells_mutex_;
  UniqueFd own_fd_;
  std::atomic<int> event_fd_ = -1;  // The same, to read with no lock.
  absl::flat_hash_map<Bell*, OpenedBell> others_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_CHANNELS_ATTACHMENT_H_
