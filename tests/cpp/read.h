#ifndef TENSORLEND_TESTS_CPP_READ_H_
#define TENSORLEND_TESTS_CPP_READ_H_

#include <cstdint>
#include <vector>

#include "tensorlend/tensor.h"

namespace tensorlend {

// The elements of a contiguous int32 tensor in host memory.
inline std::vector<int32_t> Read(const Tensor& tensor) {
  const auto* data = static_cast<const int32_t*>(tensor.data());
  return {data, data + (tensor.nbytes() / sizeof(int32_t))};
}

}  // namespace tensorlend

#endif  // TENSORLEND_TESTS_CPP_READ_H_
