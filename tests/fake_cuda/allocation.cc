// cuMemAlloc memory, and sharing it through legacy IPC.

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "tests/fake_cuda/address_space.h"
#include "tests/fake_cuda/call.h"
#include "tests/fake_cuda/capture.h"
#include "tests/fake_cuda/memory.h"

namespace fake_cuda {
namespace {

// What a CUipcMemHandle holds.
struct Export {
  uint64_t nonce;
  pid_t pid;
  int fd;
};

Mapping* FindBase(CUdeviceptr base, Mapping::Kind kind) {
  const auto found = driver().mappings.find(base);
  if (found == driver().mappings.end() || found->second->kind != kind)
    return nullptr;
  return found->second.get();
}

// Returns null unless the exporter still has the memory.
std::shared_ptr<Memory> OpenExport(const Export& source) {
  const std::string path = "/proc/" + std::to_string(source.pid) + "/fd/" +
                           std::to_string(source.fd);
  // The number may have been reused for a file that must not be opened.
  char target[64] = {};
  if (readlink(path.c_str(), target, sizeof(target) - 1) < 0 ||
      !std::string_view(target).starts_with("/memfd:fake-cuda")) {
    return nullptr;
  }
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return nullptr;
  std::shared_ptr<Memory> memory = Memory::Open(fd);
  close(fd);
  if (!memory || memory->nonce() != source.nonce || memory->freed())
    return nullptr;
  return memory;
}

}  // namespace

extern "C" CUresult cuMemAlloc_v2(CUdeviceptr* ptr, size_t size) {
  FAKE_CUDA_ENTER_CONTEXT();
  FAKE_CUDA_TRY(CheckUnsafeCall());
  if (ptr == nullptr || size == 0) return CUDA_ERROR_INVALID_VALUE;
  std::shared_ptr<Memory> memory;
  FAKE_CUDA_TRY(
      Memory::Create(context->device, size, Memory::Sharing::kLegacy, memory));
  const Mapping* mapping =
      AddContextMapping(*context, Mapping::Kind::kAllocated, std::move(memory));
  if (mapping == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  *ptr = mapping->base;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemFree_v2(CUdeviceptr ptr) {
  FAKE_CUDA_ENTER_CONTEXT();
  FAKE_CUDA_TRY(CheckUnsafeCall());
  if (ptr == 0) return CUDA_SUCCESS;
  if (FindBase(ptr, Mapping::Kind::kAllocated) == nullptr)
    return CUDA_ERROR_INVALID_VALUE;
  RemoveMapping(ptr);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr ptr) {
  FAKE_CUDA_ENTER_CONTEXT();
  const Mapping* mapping = FindBase(ptr, Mapping::Kind::kAllocated);
  if (handle == nullptr || mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const Export source = {mapping->memory->nonce(), getpid(),
                         mapping->memory->fd()};
  *handle = {};
  std::memcpy(handle->reserved, &source, sizeof(source));
  return CUDA_SUCCESS;
}

extern "C" CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* ptr,
                                          CUipcMemHandle handle,
                                          unsigned flags) {
  FAKE_CUDA_ENTER_CONTEXT();
  if (ptr == nullptr || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    return CUDA_ERROR_INVALID_VALUE;
  Export source;
  std::memcpy(&source, handle.reserved, sizeof(source));
  if (source.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  std::shared_ptr<Memory> memory = OpenExport(source);
  if (!memory) return CUDA_ERROR_INVALID_HANDLE;
  if (!IsVisible(memory->device())) return CUDA_ERROR_MAP_FAILED;
  Mapping* opened = nullptr;
  for (const auto& [base, mapping] : driver().mappings) {
    if (mapping->context == context &&
        mapping->memory->nonce() == source.nonce) {
      opened = mapping.get();
    }
  }
  if (opened == nullptr) {
    opened =
        AddContextMapping(*context, Mapping::Kind::kOpened, std::move(memory));
  }
  if (opened == nullptr) return CUDA_ERROR_MAP_FAILED;
  ++opened->opens;
  *ptr = opened->base;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuIpcCloseMemHandle(CUdeviceptr ptr) {
  FAKE_CUDA_ENTER_CONTEXT();
  Mapping* mapping = FindBase(ptr, Mapping::Kind::kOpened);
  if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (mapping->context != context) return CUDA_ERROR_INVALID_CONTEXT;
  if (--mapping->opens == 0) RemoveMapping(ptr);
  return CUDA_SUCCESS;
}

}  // namespace fake_cuda
