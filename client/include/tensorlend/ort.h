// Tensors as Ort::Value, and back, without copying. Link tensorlend::ort.
// tensorlend/ort_dlpack.h says how types that ONNX Runtime lacks are carried.
#ifndef TENSORLEND_ORT_H_
#define TENSORLEND_ORT_H_

#include "absl/status/statusor.h"
#include "onnxruntime_cxx_api.h"
#include "tensorlend/tensor.h"

namespace tensorlend {

// The value keeps the tensor's memory alive. ONNX Runtime has no read-only
// values: use a read-only tensor as an input, never as an output.
absl::StatusOr<Ort::Value> ToOrtValue(const Tensor& tensor);

// The tensor owns `value`, so the Ort::Env that allocated it must outlive the
// tensor. On failure, `value` is left intact.
absl::StatusOr<Tensor> FromOrtValue(Ort::Value&& value);

}  // namespace tensorlend

#endif  // TENSORLEND_ORT_H_
