#ifndef TENSORLEND_CLIENT_LEASE_H_
#define TENSORLEND_CLIENT_LEASE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <thread>

#include "absl/status/status.h"
#include "common/cuda/fence.h"
#include "common/memory_backend.h"
#include "tensorlend/v1/tensor.pb.h"

namespace tensorlend::internal {

class Connection;
class Segment;
struct Patience;

// One hold on a block, and the mappings that reach it. Destroying it gives the
// hold up once this process's GPU work is done with it, without waiting for
// that. Thread-safe once mapped.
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

  // Whether `data` is in the writable mapping of a held cuda_host block.
  static bool IsPinnedBuffer(const std::byte* data);

  // Maps the block read-only and, for kReadWrite, writable too, for use as
  // memory of the device `as`. The methods below need that.
  absl::Status Map(Access access, Device as, const Patience& patience);

  // Where the block really is.
  Device device() const;

  // Says that the application has the block's address, so that any GPU work
  // that it queues may touch the block.
  void Expose() { use_ = Use::kAnyStream; }
  bool ever_exposed() const { return use_ != Use::kNone; }
  // Until the next Expose, only what is on `stream` by now need be waited for,
  // with the work that earlier calls named.
  absl::Status ReleaseAfter(Stream stream);

  // Readies the block to be published: the CPU's writes become visible to the
  // device, and a pinned buffer stays pinned at its read-only address.
  absl::Status Flush();

  // The block's first byte, in a mapping that Map has made.
  std::byte* data(Access access) const;

  Connection& connection() const { return *connection_; }
  uint64_t block_id() const { return block_id_; }
  State state() const { return state_; }
  void set_state(State state) { state_ = state; }

 private:
  enum class Use : uint8_t { kNone, kAnyStream, kMarked };

  Mapping* in_use() const {
    return writable_ != nullptr ? writable_ : readable_;
  }

  std::shared_ptr<Connection> connection_;
  uint64_t block_id_;
  uint64_t segment_id_;
  uint64_t offset_;
  uint64_t size_;
  std::atomic<State> state_;
  std::atomic<Use> use_ = Use::kNone;
  int fork_generation_;
  Device used_as_;
  std::shared_ptr<Segment> segment_;  // Set once mapped.
  Mapping* readable_ = nullptr;
  Mapping* writable_ = nullptr;
  // By thread too, as one handle names each thread's default stream. Guarded by
  // ForkLock().
  std::map<std::pair<Stream, std::thread::id>, std::unique_ptr<StreamMark>>
      marks_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_LEASE_H_
