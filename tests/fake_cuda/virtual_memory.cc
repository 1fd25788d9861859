// Virtual memory management. None of it needs a context.

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "tests/fake_cuda/address_space.h"
#include "tests/fake_cuda/call.h"
#include "tests/fake_cuda/memory.h"

namespace fake_cuda {
namespace {

bool IsGranular(CUdeviceptr base, size_t size) {
  return size != 0 && size % kGranularity == 0 && base % kGranularity == 0 &&
         base + size > base;
}

CUresult FindLocation(const CUmemLocation& location, int& device) {
  if (location.type != CU_MEM_LOCATION_TYPE_DEVICE)
    return CUDA_ERROR_INVALID_VALUE;
  return FindDevice(location.id, device);
}

CUresult CheckProperties(const CUmemAllocationProp* prop, int& device) {
  if (prop == nullptr || prop->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      prop->win32HandleMetaData != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (prop->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE &&
      prop->requestedHandleTypes != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return FindLocation(prop->location, device);
}

CUmemGenericAllocationHandle AddHandle(std::shared_ptr<Memory> memory) {
  const auto handle = driver().NewId<CUmemGenericAllocationHandle>();
  driver().handles[handle] = std::move(memory);
  return handle;
}

std::shared_ptr<Memory> FindHandle(CUmemGenericAllocationHandle handle) {
  const auto found = driver().handles.find(handle);
  return found == driver().handles.end() ? nullptr : found->second;
}

bool IsReserved(CUdeviceptr base, size_t size) {
  auto found = driver().reservations.upper_bound(base);
  if (found == driver().reservations.begin()) return false;
  --found;
  return base + size <= found->first + found->second;
}

bool HasMappings(CUdeviceptr base, size_t size) {
  const auto next = driver().mappings.lower_bound(base);
  return FindMapping(base) ||
         (next != driver().mappings.end() && next->first < base + size);
}

// Finds the whole mappings that make up exactly the range.
CUresult FindTiles(CUdeviceptr base, size_t size,
                   std::vector<Mapping*>& tiles) {
  if (!IsGranular(base, size)) return CUDA_ERROR_INVALID_VALUE;
  CUdeviceptr next = base;
  while (next < base + size) {
    const auto found = driver().mappings.find(next);
    if (found == driver().mappings.end() ||
        found->second->kind != Mapping::Kind::kVirtual) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    tiles.push_back(found->second.get());
    next += found->second->size;
  }
  return next == base + size ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

extern "C" CUresult cuMemGetAllocationGranularity(
    size_t* granularity, const CUmemAllocationProp* prop,
    CUmemAllocationGranularity_flags option) {
  FAKE_CUDA_ENTER();
  int device = 0;
  FAKE_CUDA_TRY(CheckProperties(prop, device));
  if (granularity == nullptr ||
      (option != CU_MEM_ALLOC_GRANULARITY_MINIMUM &&
       option != CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemCreate(CUmemGenericAllocationHandle* handle,
                                size_t size, const CUmemAllocationProp* prop,
                                unsigned long long flags) {
  FAKE_CUDA_ENTER();
  int device = 0;
  FAKE_CUDA_TRY(CheckProperties(prop, device));
  if (handle == nullptr || !IsGranular(0, size) || flags != 0)
    return CUDA_ERROR_INVALID_VALUE;
  const Memory::Sharing sharing =
      prop->requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE
          ? Memory::Sharing::kNone
          : Memory::Sharing::kDescriptor;
  std::shared_ptr<Memory> memory;
  FAKE_CUDA_TRY(Memory::Create(device, size, sharing, memory));
  *handle = AddHandle(std::move(memory));
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  FAKE_CUDA_ENTER();
  return driver().handles.erase(handle) > 0 ? CUDA_SUCCESS
                                            : CUDA_ERROR_INVALID_VALUE;
}

extern "C" CUresult cuMemExportToShareableHandle(
    void* shareable, CUmemGenericAllocationHandle handle,
    CUmemAllocationHandleType type, unsigned long long flags) {
  FAKE_CUDA_ENTER();
  const std::shared_ptr<Memory> memory = FindHandle(handle);
  if (shareable == nullptr || flags != 0 ||
      type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !memory ||
      memory->sharing() != Memory::Sharing::kDescriptor) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const int fd = fcntl(memory->fd(), F_DUPFD_CLOEXEC, 0);
  if (fd < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  *static_cast<int*>(shareable) = fd;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemImportFromShareableHandle(
    CUmemGenericAllocationHandle* handle, void* os,
    CUmemAllocationHandleType type) {
  FAKE_CUDA_ENTER();
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
    return CUDA_ERROR_NOT_SUPPORTED;
  // The argument is the descriptor itself, not its address.
  const auto fd = reinterpret_cast<intptr_t>(os);
  if (handle == nullptr || !std::in_range<int>(fd))
    return CUDA_ERROR_INVALID_VALUE;
  std::shared_ptr<Memory> memory = Memory::Open(static_cast<int>(fd));
  if (!memory || memory->sharing() != Memory::Sharing::kDescriptor)
    return CUDA_ERROR_INVALID_VALUE;
  if (!IsVisible(memory->device())) return CUDA_ERROR_NOT_SUPPORTED;
  *handle = AddHandle(std::move(memory));
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size,
                                        size_t alignment, CUdeviceptr addr,
                                        unsigned long long flags) {
  FAKE_CUDA_ENTER();
  if (ptr == nullptr || !IsGranular(addr, size) || flags != 0 ||
      (alignment != 0 && !std::has_single_bit(alignment))) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const CUdeviceptr base =
      ReserveAddresses(size, std::max(alignment, kGranularity));
  if (base == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  driver().reservations[base] = size;
  *ptr = base;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  FAKE_CUDA_ENTER();
  const auto found = driver().reservations.find(ptr);
  if (found == driver().reservations.end() || found->second != size ||
      HasMappings(ptr, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  driver().reservations.erase(found);
  FreeAddresses(ptr, size);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset,
                             CUmemGenericAllocationHandle handle,
                             unsigned long long flags) {
  FAKE_CUDA_ENTER();
  std::shared_ptr<Memory> memory = FindHandle(handle);
  if (!memory || offset != 0 || flags != 0 || !IsGranular(ptr, size) ||
      size > memory->size() || !IsReserved(ptr, size) ||
      HasMappings(ptr, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (size < memory->size()) return CUDA_ERROR_NOT_SUPPORTED;
  AddMapping(ptr, std::move(memory));
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  FAKE_CUDA_ENTER();
  std::vector<Mapping*> tiles;
  FAKE_CUDA_TRY(FindTiles(ptr, size, tiles));
  for (const Mapping* mapping : tiles) RemoveMapping(mapping->base);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size,
                                   const CUmemAccessDesc* desc, size_t count) {
  FAKE_CUDA_ENTER();
  if (desc == nullptr || count == 0) return CUDA_ERROR_INVALID_VALUE;
  std::vector<Mapping*> tiles;
  FAKE_CUDA_TRY(FindTiles(ptr, size, tiles));
  std::map<int, CUmemAccess_flags> grants;
  for (size_t i = 0; i < count; ++i) {
    int device = 0;
    FAKE_CUDA_TRY(FindLocation(desc[i].location, device));
    const CUmemAccess_flags flags = desc[i].flags;
    if (flags != CU_MEM_ACCESS_FLAGS_PROT_NONE &&
        flags != CU_MEM_ACCESS_FLAGS_PROT_READ &&
        flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    grants[device] = flags;
  }
  for (Mapping* mapping : tiles) {
    for (const auto& [device, flags] : grants) mapping->access[device] = flags;
  }
  return CUDA_SUCCESS;
}

}  // namespace fake_cuda
