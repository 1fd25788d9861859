// One run of a session, with its outputs in shared memory.
#ifndef TENSORLEND_COMMON_ONNX_RUN_H_
#define TENSORLEND_COMMON_ONNX_RUN_H_

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/onnx/scratch.h"
#include "common/onnx/signature.h"

namespace tensorlend::internal {

struct RunOutput {
  std::string name;
  Spec spec;
  // Unless it has no elements, it lies `offset` bytes into one of these.
  Chunk chunk;
  std::optional<size_t> input;
  uint64_t offset = 0;
};

struct RunResult {
  std::vector<RunOutput> outputs;
  std::string meta;
  uint64_t copied_bytes = 0;
};

// Runs on the scratch's device. An output that is not in the scratch is copied
// there, unless it lies in an input for which `may_alias` is true. Returns only
// when no work of the run is left on the device.
absl::StatusOr<RunResult> RunInScratch(
    Ort::Session& session, const Signature& signature,
    std::vector<NamedView> inputs, const std::vector<std::string>& outputs,
    absl::FunctionRef<bool(size_t input)> may_alias,
    const Ort::RunOptions& options, Scratch& scratch);

absl::Status RunTimedOut(absl::Duration timeout);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_ONNX_RUN_H_
