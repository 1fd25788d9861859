#ifndef TENSORLEND_SERVER_SESSIONS_H_
#define TENSORLEND_SERVER_SESSIONS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/random/random.h"
#include "absl/status/statusor.h"
#include "server/pool.h"

namespace tensorlend::internal {

// Random, so that an id from an earlier run of the daemon names nobody.
using SessionId = uint64_t;

// The named owner of some holds on blocks.
class Session {
 public:
  const std::string& name() const { return name_; }
  void set_name(std::string name) { name_ = std::move(name); }

  // A session that has said goodbye keeps its holds, but can own no new values.
  bool ended() const { return ended_; }
  void End() { ended_ = true; }

  void Hold(const BlockPtr& block);
  // Gives up one hold. Returns false if there was none.
  bool Release(uint64_t block_id);
  // Returns null if the block is not held.
  BlockPtr Find(uint64_t block_id) const;
  void CopyHoldsFrom(const Session& other);

  uint64_t hold_count() const { return hold_count_; }
  // On one device, or on all.
  uint64_t HeldBytes(std::optional<Device> device = {}) const;

 private:
  struct Held {
    BlockPtr block;
    uint64_t count = 0;
  };

  std::string name_;
  bool ended_ = false;
  absl::flat_hash_map<uint64_t, Held> holds_;
  uint64_t hold_count_ = 0;
};

class Sessions {
 public:
  SessionId Open(std::string name);
  // Drops the session's holds.
  void Close(SessionId id) { sessions_.erase(id); }
  // Fails with FailedPrecondition if there is no such session.
  absl::StatusOr<Session*> Find(SessionId id);

  const absl::node_hash_map<SessionId, Session>& all() const {
    return sessions_;
  }

 private:
  absl::node_hash_map<SessionId, Session> sessions_;
  absl::BitGen random_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_SESSIONS_H_
