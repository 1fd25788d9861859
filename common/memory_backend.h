// The interface to one device's shareable memory.
#ifndef TENSORLEND_COMMON_MEMORY_BACKEND_H_
#define TENSORLEND_COMMON_MEMORY_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace tensorlend::internal {

// What another process needs to map a region.
struct RegionHandle {
  UniqueFd fd;
  uint64_t size = 0;
};

// One shareable allocation, in the process that made it. Thread-safe.
class Region {
 public:
  virtual ~Region() = default;

  // The device address of the first byte.
  virtual std::byte* data() const = 0;

  // Backs a range with memory, so that touching it cannot fault, or fails with
  // ResourceExhausted. May be slow. Ranges are multiples of the granularity.
  virtual absl::Status Commit(uint64_t offset, uint64_t size) = 0;

  // Gives a range's memory back, whoever has it mapped. Its contents are lost.
  // May be slow. Does nothing unless the backend is sparse.
  virtual void Decommit(uint64_t offset, uint64_t size) = 0;

  virtual absl::StatusOr<RegionHandle> Export() const = 0;
};

// A region as another process sees it. Stays valid after the region, and its
// process, are gone.
class Mapping {
 public:
  virtual ~Mapping() = default;
  virtual std::byte* data() const = 0;
};

enum class Access : uint8_t { kRead, kReadWrite };

// Thread-safe.
class MemoryBackend {
 public:
  virtual ~MemoryBackend() = default;

  // Sizes and committed ranges are multiples of this.
  virtual uint64_t granularity() const = 0;

  // Whether a region costs only what is committed. If not, it must be committed
  // whole, and only destroying it frees its memory.
  virtual bool sparse() const = 0;

  // Returns a region with nothing committed. Quick.
  virtual absl::StatusOr<std::unique_ptr<Region>> Create(uint64_t size) = 0;

  // Maps an exported region without copying.
  virtual absl::StatusOr<std::unique_ptr<Mapping>> Import(
      const RegionHandle& handle, Access access) = 0;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_MEMORY_BACKEND_H_
