#ifndef TENSORLEND_COMMON_SHM_BACKEND_H_
#define TENSORLEND_COMMON_SHM_BACKEND_H_

#include "common/memory_backend.h"

namespace tensorlend::internal {

// CPU memory in memfds that are sealed against resizing. They have no name in
// /dev/shm and do not count against its size.
MemoryBackend& ShmBackend();

}  // namespace tensorlend::internal

#endif  // TENSORLEND_COMMON_SHM_BACKEND_H_
