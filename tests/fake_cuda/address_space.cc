#include "tests/fake_cuda/address_space.h"

#include <sys/mman.h>

#include <utility>

#include "tests/fake_cuda/memory.h"

namespace fake_cuda {
namespace {

// Always leaves a gap, so that an overrun cannot land in the next mapping.
size_t PaddedSize(size_t size) {
  return (size / kGranularity + 1) * kGranularity;
}

}  // namespace

CUdeviceptr ReserveAddresses(size_t size, size_t alignment) {
  if (size + alignment < size) return 0;
  void* address = mmap(nullptr, size + alignment, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) return 0;
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  const CUdeviceptr base = (start + alignment - 1) & ~(alignment - 1);
  if (base > start) FreeAddresses(start, base - start);
  FreeAddresses(base + size, start + alignment - base);
  return base;
}

void FreeAddresses(CUdeviceptr base, size_t size) {
  munmap(std::bit_cast<void*>(base), size);
}

Mapping& AddMapping(CUdeviceptr base, std::shared_ptr<Memory> memory) {
  auto& mapping = driver().mappings[base] = std::make_shared<Mapping>();
  mapping->base = base;
  mapping->size = memory->size();
  mapping->id = driver().NewId();
  mapping->memory = std::move(memory);
  return *mapping;
}

Mapping* AddContextMapping(Context& context, Mapping::Kind kind,
                           std::shared_ptr<Memory> memory) {
  const CUdeviceptr base =
      ReserveAddresses(PaddedSize(memory->size()), kGranularity);
  if (base == 0) return nullptr;
  Mapping& mapping = AddMapping(base, std::move(memory));
  mapping.kind = kind;
  mapping.context = &context;
  mapping.access[context.device] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return &mapping;
}

void RemoveMapping(CUdeviceptr base) {
  const auto node = driver().mappings.extract(base);
  Mapping& mapping = *node.mapped();
  for (auto& access : mapping.access) access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
  if (mapping.kind == Mapping::Kind::kAllocated) mapping.memory->MarkFreed();
  if (mapping.kind != Mapping::Kind::kVirtual)
    FreeAddresses(base, PaddedSize(mapping.size));
}

std::shared_ptr<Mapping> FindMapping(CUdeviceptr address) {
  auto found = driver().mappings.upper_bound(address);
  if (found == driver().mappings.begin()) return nullptr;
  --found;
  return address - found->first < found->second->size ? found->second : nullptr;
}

std::shared_ptr<Mapping> Accessor::Find(CUdeviceptr address) const {
  std::lock_guard lock(driver().mutex);
  std::shared_ptr<Mapping> mapping = FindMapping(address);
  return mapping && mapping->id <= last_id_ ? mapping : nullptr;
}

bool Accessor::Allows(const Mapping& mapping, bool write) const {
  const bool through_owner =
      engine_ == Engine::kCopy && mapping.context != nullptr;
  const int access =
      mapping.access[through_owner ? mapping.context->device : device_];
  return !mapping.memory->freed() &&
         (access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
          (access == CU_MEM_ACCESS_FLAGS_PROT_READ && !write));
}

}  // namespace fake_cuda
