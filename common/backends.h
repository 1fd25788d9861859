#ifndef TENSORLEND_COMMON_BACKENDS_H_
#define TENSORLEND_COMMON_BACKENDS_H_

#include "absl/status/statusor.h"
#include "common/layout.h"
#include "common/memory_backend.h"
#include "tensorlend/device.h"

namespace tensorlend::internal {

// Returns the backend for `device`, which lives as long as the process, or
// FailedPrecondition saying why there is none.
absl::StatusOr<MemoryBackend*> BackendFor(Device device);

// Copies the elements of `source`, compactly, to `target` on `device`.
absl::Status Transfer(const View& source, Device device, std::byte* target);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_BACKENDS_H_
