// What the daemon can say about a value without lending its bytes.
#ifndef TENSORLEND_DESCRIPTION_H_
#define TENSORLEND_DESCRIPTION_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tensorlend/device.h"
#include "tensorlend/dtype.h"

namespace tensorlend {

struct ListEntry {
  std::string name;
  std::string ref;
  uint64_t nbytes = 0;
};

struct Description {
  struct OfTensor {
    std::string name;  // Empty outside a bundle.
    DType dtype = DType::kUInt8;
    std::vector<int64_t> shape;
    Device device;  // As the daemon numbers it.
    uint64_t nbytes = 0;
  };
  std::string ref;
  std::string meta;
  bool is_bundle = false;
  bool is_mutable = false;
  std::vector<OfTensor> tensors;
};

}  // namespace tensorlend

#endif  // TENSORLEND_DESCRIPTION_H_
