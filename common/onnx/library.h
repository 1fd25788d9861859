#ifndef TENSORLEND_COMMON_ONNX_LIBRARY_H_
#define TENSORLEND_COMMON_ONNX_LIBRARY_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "onnxruntime_c_api.h"

namespace tensorlend::internal {

// Loads an ONNX Runtime library for good, and returns its entry point. A bare
// file name is searched for as dlopen does. Fails with InvalidArgument if it is
// no such library, or is older than the headers.
absl::StatusOr<const OrtApiBase*> LoadRuntimeLibrary(
    const std::filesystem::path& path);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_ONNX_LIBRARY_H_
