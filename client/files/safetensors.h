// The safetensors format: a length, a JSON header, and the elements.
#ifndef TENSORLEND_CLIENT_FILES_SAFETENSORS_H_
#define TENSORLEND_CLIENT_FILES_SAFETENSORS_H_

#include "absl/status/statusor.h"
#include "client/files/catalog.h"
#include "client/files/output_file.h"
#include "tensorlend/bundle.h"

namespace tensorlend::internal {

// The size of the length that a file starts with.
inline constexpr size_t kLengthBytes = 8;

// The entries are in the header's order.
absl::StatusOr<Catalog> ReadSafetensors(const SharedFile& file);

bool SafetensorsHolds(DType dtype);

// The format must hold each member's dtype.
absl::Status WriteSafetensors(const Bundle& bundle, OutputFile& file,
                              Meter& meter);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_FILES_SAFETENSORS_H_
