// NumPy's .npy format: a header in Python's syntax, and the elements.
#ifndef TENSORLEND_CLIENT_FILES_NPY_H_
#define TENSORLEND_CLIENT_FILES_NPY_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/files/catalog.h"
#include "tensorlend/tensor.h"

namespace tensorlend::internal {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Describes the array that fills `extent`. The entry has no name.
absl::StatusOr<Entry> ReadNpy(const FileExtent& extent);

bool NpyHolds(DType dtype);

// All that comes before the row-major elements. The format must hold the dtype.
std::string NpyHeader(const Tensor& tensor);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_FILES_NPY_H_
