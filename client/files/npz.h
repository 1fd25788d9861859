// NumPy's .npz format: a zip archive of .npy files.
#ifndef TENSORLEND_CLIENT_FILES_NPZ_H_
#define TENSORLEND_CLIENT_FILES_NPZ_H_

#include "absl/status/statusor.h"
#include "client/files/catalog.h"
#include "client/files/output_file.h"
#include "tensorlend/bundle.h"

namespace tensorlend::internal {

// The entries are in the archive's order.
absl::StatusOr<Catalog> ReadNpz(const SharedFile& file);

// The .npy format must hold each member's dtype.
absl::Status WriteNpz(const Bundle& bundle, OutputFile& file, Meter& meter);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_FILES_NPZ_H_
