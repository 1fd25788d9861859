#include "common/backends.h"

#include "absl/strings/str_format.h"
#include "common/host_copy.h"
#include "common/shm_backend.h"
#include "common/status.h"

namespace tensorlend::internal {

absl::StatusOr<MemoryBackend*> BackendFor(Device device) {
  if (device == Device{}) return &ShmBackend();
  return absl::FailedPreconditionError(absl::StrFormat(
      "The device %v is not available: tensorlend shares CPU memory only.",
      device));
}

absl::Status Transfer(const View& source, Device device, std::byte* target) {
  TL_RETURN_IF_ERROR(BackendFor(device).status());
  if (source.spec.device.type != DeviceType::kCudaHost) {
    TL_RETURN_IF_ERROR(BackendFor(source.spec.device).status());
  }
  CopyCompact(source, target);
  return absl::OkStatus();
}

}  // namespace tensorlend::internal
