// The daemon's ONNX Runtime.
#ifndef TENSORLEND_SERVER_RUNTIME_H_
#define TENSORLEND_SERVER_RUNTIME_H_

#include <string>

#include "absl/status/status.h"
#include "onnxruntime_cxx_api.h"

namespace tensorlend::internal {

// Uses the library at `path` in place of the one that the daemon is linked
// with. With no path, uses onnxruntime-gpu's if that is installed beside the
// Python package. Must come before any other use of the runtime.
absl::Status ChooseRuntime(std::string path);

// Made on first use, with one thread pool for every session. Never destroyed.
Ort::Env& RuntimeEnv();

}  // namespace tensorlend::internal

#endif  // TENSORLEND_SERVER_RUNTIME_H_
