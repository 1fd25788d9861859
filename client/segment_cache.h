#ifndef TENSORLEND_CLIENT_SEGMENT_CACHE_H_
#define TENSORLEND_CLIENT_SEGMENT_CACHE_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/backends.h"
#include "common/memory_backend.h"
#include "common/status.h"

namespace tensorlend::internal {

// A daemon's segments, each mapped at most once for reading and once for
// writing. A mapping outlives the cache while anyone uses it. Not thread-safe.
class SegmentCache {
 public:
  bool Has(uint64_t id) const { return segments_.contains(id); }

  void Add(uint64_t id, Device device, RegionHandle handle) {
    segments_.try_emplace(
        id, Segment{.device = device, .handle = std::move(handle)});
  }

  // The segment must have been added.
  absl::StatusOr<std::shared_ptr<Mapping>> Map(uint64_t id, Access access) {
    Segment& segment = segments_.at(id);
    std::shared_ptr<Mapping>& mapping =
        access == Access::kRead ? segment.readable : segment.writable;
    if (mapping == nullptr) {
      TL_ASSIGN_OR_RETURN(MemoryBackend * backend, BackendFor(segment.device));
      TL_ASSIGN_OR_RETURN(mapping, backend->Import(segment.handle, access));
    }
    return mapping;
  }

  void Forget(uint64_t id) { segments_.erase(id); }
  void Clear() { segments_.clear(); }

 private:
  struct Segment {
    Device device;
    RegionHandle handle;
    std::shared_ptr<Mapping> readable;
    std::shared_ptr<Mapping> writable;
  };
  absl::flat_hash_map<uint64_t, Segment> segments_;
};

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_SEGMENT_CACHE_H_
