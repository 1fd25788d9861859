#ifndef TENSORLEND_COMMON_HOST_COPY_H_
#define TENSORLEND_COMMON_HOST_COPY_H_

#include <cstddef>

#include "common/layout.h"

namespace tensorlend::internal {

// Writes the elements of `source`, which is in host memory, to the
// `source.spec.nbytes` bytes at `target`: row-major, native-endian and packed.
void CopyCompact(const View& source, std::byte* target);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_HOST_COPY_H_
