#ifndef TENSORLEND_CLIENT_LEASE_H_
#define TENSORLEND_CLIENT_LEASE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "common/memory_backend.h"
#include "tensorlend/v1/tensor.pb.h"

namespace tensorlend::internal {

class Connection;
struct Patience;

// One hold on a block, and the mappings that reach it. Destroying it gives the
// hold up, without waiting. Thread-safe once mapped.
class Lease : public std::enable_shared_from_this<Lease> {
 public:
  // As the daemon has it: fresh until published, then one of the others.
  enum class State : uint8_t { kFresh, kImmutable, kMutable };

  // Takes over a hold that the daemon granted on `connection`.
  Lease(std::shared_ptr<Connection> connection, const v1::Block& block,
        State state);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  // Returns a lease whose read-only mapping has all of the range, or null.
  static std::shared_ptr<Lease> Covering(const std::byte* data, uint64_t size);

  // Maps the block read-only and, for kReadWrite, writable too.
  absl::Status Map(Access access, const Patience& patience);

  // The block's first byte, in a mapping that Map has made.
  std::byte* data(Access access) const;

  Connection& connection() const { return *connection_; }
  uint64_t block_id() const { return block_id_; }
  State state() const { return state_; }
  void set_state(State state) { state_ = state; }

 private:
  std::shared_ptr<Connection> connection_;
  uint64_t block_id_;
  uint64_t segment_id_;
  uint64_t offset_;
  uint64_t size_;
  std::atomic<State> state_;
  std::shared_ptr<Mapping> readable_;
  std::shared_ptr<Mapping> writable_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_LEASE_H_
