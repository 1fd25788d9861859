#include "tests/fake_cuda/testing.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

namespace fake_cuda {
namespace {

// The caller's settings must not reach the tests.
[[gnu::constructor]] void ClearSettings() {
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "FAKE_CUDA_FAIL",
                           "FAKE_CUDA_MEMORY_MIB", "FAKE_CUDA_TRACE"}) {
    unsetenv(name);
  }
}

}  // namespace

void Expect(CUresult actual, CUresult expected, const char* file, int line) {
  if (actual != expected) {
    ADD_FAILURE_AT(file, line)
        << "Got result " << actual << " instead of " << expected;
  }
}

Child::Child(const std::function<void()>& body) {
  std::fflush(nullptr);
  pid_ = fork();
  if (pid_ < 0) std::abort();
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(60);
  body();
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

Child::~Child() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  Wait();
}

int Child::Wait() {
  int status = -1;
  waitpid(pid_, &status, 0);
  pid_ = 0;
  return status;
}

Gate::Gate(CUstream stream) : open_(std::make_shared<std::atomic<bool>>()) {
  using Flag = decltype(open_);
  const auto wait = [](void* data) {
    const std::unique_ptr<Flag> open(static_cast<Flag*>(data));
    (*open)->wait(false);
  };
  EXPECT_CU_OK(cuLaunchHostFunc(stream, wait, new Flag(open_)));
}

void Gate::Open() {
  *open_ = true;
  open_->notify_all();
}

CUcontext Enter(CUdevice device) {
  CUcontext context = nullptr;
  EXPECT_CU_OK(cuInit(0));
  EXPECT_CU_OK(cuDevicePrimaryCtxRetain(&context, device));
  EXPECT_CU_OK(cuCtxPushCurrent(context));
  return context;
}

CUstream MakeStream(unsigned flags) {
  CUstream stream = nullptr;
  EXPECT_CU_OK(cuStreamCreate(&stream, flags));
  return stream;
}

CUevent MakeEvent() {
  CUevent event = nullptr;
  EXPECT_CU_OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

CUdeviceptr Allocate(size_t size) {
  CUdeviceptr address = 0;
  EXPECT_CU_OK(cuMemAlloc(&address, size));
  return address;
}

CUmemAllocationProp Properties(CUdevice device,
                               CUmemAllocationHandleType type) {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes = type,
          .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
          .win32HandleMetaData = nullptr,
          .allocFlags = {}};
}

CUmemGenericAllocationHandle Create(const CUmemAllocationProp& properties) {
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_CU_OK(cuMemCreate(&handle, kGranule, &properties, 0));
  return handle;
}

CUdeviceptr Map(CUmemGenericAllocationHandle handle) {
  CUdeviceptr address = 0;
  EXPECT_CU_OK(cuMemAddressReserve(&address, kGranule, 0, 0, 0));
  EXPECT_CU_OK(cuMemMap(address, kGranule, 0, handle, 0));
  return address;
}

CUdeviceptr Grant(CUdeviceptr address, CUdevice device,
                  CUmemAccess_flags flags) {
  const CUmemAccessDesc access = {
      {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, flags};
  EXPECT_CU_OK(cuMemSetAccess(address, kGranule, &access, 1));
  return address;
}

uint32_t Read(CUdeviceptr address, CUstream stream) {
  uint32_t value = 0;
  EXPECT_CU_OK(cuMemcpyDtoHAsync(&value, address, sizeof(value), stream));
  return value;
}

CUresult Write(CUdeviceptr address, uint32_t value) {
  const CUresult result =
      cuMemcpyHtoDAsync(address, &value, sizeof(value), nullptr);
  return result == CUDA_SUCCESS ? cuStreamSynchronize(nullptr) : result;
}

}  // namespace fake_cuda
