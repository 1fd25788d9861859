#include "tests/fake_cuda/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "tests/fake_cuda/state.h"

namespace fake_cuda {
namespace {

constexpr uint64_t kMagic = 0xfa4ec0da'fa4ec0da;

// Only the ends get garbage, so that large allocations stay cheap.
constexpr size_t kGarbageBytes = size_t{64} << 10;
constexpr int kGarbage = 0xa5;

}  // namespace

CUresult Memory::Create(int device, size_t size, Sharing sharing,
                        std::shared_ptr<Memory>& memory) {
  std::atomic<size_t>& used = driver().used_memory[device];
  if (size > driver().total_memory - used) return CUDA_ERROR_OUT_OF_MEMORY;
  const int fd = memfd_create("fake-cuda", MFD_CLOEXEC);
  if (fd < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  if (ftruncate(fd, static_cast<off_t>(kDataOffset + size)) != 0) {
    close(fd);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  memory = Adopt(fd, kDataOffset + size);
  if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
  std::random_device random;
  new (memory->header_)
      Header{kMagic,  std::uniform_int_distribution<uint64_t>()(random),
             size,    device,
             sharing, false};
  const size_t garbage = std::min(size, kGarbageBytes);
  std::memset(memory->data(), kGarbage, garbage);
  std::memset(memory->data() + size - garbage, kGarbage, garbage);
  used += size;
  memory->charged_ = true;
  return CUDA_SUCCESS;
}

std::shared_ptr<Memory> Memory::Open(int fd) {
  struct stat status;
  if (fstat(fd, &status) != 0) return nullptr;
  const auto file_size = static_cast<size_t>(status.st_size);
  if (file_size <= kDataOffset) return nullptr;
  const int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (own < 0) return nullptr;
  std::shared_ptr<Memory> memory = Adopt(own, file_size);
  if (!memory || memory->header_->magic != kMagic ||
      memory->size() != file_size - kDataOffset) {
    return nullptr;
  }
  return memory;
}

std::shared_ptr<Memory> Memory::Adopt(int fd, size_t file_size) {
  void* address =
      mmap(nullptr, file_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) {
    close(fd);
    return nullptr;
  }
  return std::shared_ptr<Memory>(
      new Memory(fd, static_cast<Header*>(address), file_size));
}

Memory::~Memory() {
  if (charged_) driver().used_memory[device()] -= size();
  munmap(header_, file_size_);
  close(fd_);
}

}  // namespace fake_cuda
