// Names and descriptions of results. These work without cuInit, so that its
// failures can be explained.

#include "tests/fake_cuda/call.h"

namespace fake_cuda {
namespace {

struct Error {
  CUresult code;
  const char* name;
  const char* description;
};

#define FAKE_CUDA_ERROR(code, description) {code, #code, description}
constexpr Error kErrors[] = {
    FAKE_CUDA_ERROR(CUDA_SUCCESS, "no error"),
    FAKE_CUDA_ERROR(CUDA_ERROR_INVALID_VALUE, "an argument is not valid"),
    FAKE_CUDA_ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    FAKE_CUDA_ERROR(CUDA_ERROR_NOT_INITIALIZED,
                    "the driver is not initialised"),
    FAKE_CUDA_ERROR(CUDA_ERROR_DEINITIALIZED, "the driver is shutting down"),
    FAKE_CUDA_ERROR(CUDA_ERROR_STUB_LIBRARY, "the driver is a stub"),
    FAKE_CUDA_ERROR(CUDA_ERROR_NO_DEVICE, "no device is visible"),
    FAKE_CUDA_ERROR(CUDA_ERROR_INVALID_DEVICE, "no such device"),
    FAKE_CUDA_ERROR(CUDA_ERROR_INVALID_IMAGE, "the module is not valid"),
    FAKE_CUDA_ERROR(CUDA_ERROR_INVALID_CONTEXT, "no suitable context"),
    FAKE_CUDA_ERROR(CUDA_ERROR_MAP_FAILED, "cannot map the memory"),
    FAKE_CUDA_ERROR(CUDA_ERROR_NO_BINARY_FOR_GPU, "no code for this device"),
    FAKE_CUDA_ERROR(CUDA_ERROR_ECC_UNCORRECTABLE, "device memory is corrupt"),
    FAKE_CUDA_ERROR(CUDA_ERROR_INVALID_PTX, "the PTX does not compile"),
    FAKE_CUDA_ERROR(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "no PTX compiler"),
    FAKE_CUDA_ERROR(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX is too new"),
    FAKE_CUDA_ERROR(CUDA_ERROR_OPERATING_SYSTEM, "a system call failed"),
    FAKE_CUDA_ERROR(CUDA_ERROR_INVALID_HANDLE, "the handle is not valid"),
    FAKE_CUDA_ERROR(CUDA_ERROR_ILLEGAL_STATE,
                    "the object is in the wrong state"),
    FAKE_CUDA_ERROR(CUDA_ERROR_NOT_FOUND, "no such name"),
    FAKE_CUDA_ERROR(CUDA_ERROR_NOT_READY, "work is still pending"),
    FAKE_CUDA_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access"),
    FAKE_CUDA_ERROR(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
                    "the launch is too large"),
    FAKE_CUDA_ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED,
                    "the context is not retained"),
    FAKE_CUDA_ERROR(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
                    "the range overlaps a registered one"),
    FAKE_CUDA_ERROR(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
                    "the range is not registered"),
    FAKE_CUDA_ERROR(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned memory access"),
    FAKE_CUDA_ERROR(CUDA_ERROR_LAUNCH_FAILED, "a kernel failed"),
    FAKE_CUDA_ERROR(CUDA_ERROR_NOT_PERMITTED, "not permitted"),
    FAKE_CUDA_ERROR(CUDA_ERROR_NOT_SUPPORTED, "not supported"),
    FAKE_CUDA_ERROR(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
                    "the driver's parts do not match"),
    FAKE_CUDA_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "not allowed during a capture"),
    FAKE_CUDA_ERROR(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
                    "the capture is ruined"),
    FAKE_CUDA_ERROR(CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                    "a dependency leaves the capture"),
    FAKE_CUDA_ERROR(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                    "the legacy stream would wait for a capture"),
    FAKE_CUDA_ERROR(CUDA_ERROR_CAPTURED_EVENT,
                    "the event belongs to a capture"),
    FAKE_CUDA_ERROR(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
                    "another thread began the capture"),
    FAKE_CUDA_ERROR(CUDA_ERROR_UNKNOWN, "unknown error"),
};
#undef FAKE_CUDA_ERROR

CUresult Describe(CUresult code, const char* Error::* field,
                  const char** text) {
  if (text == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *text = nullptr;
  for (const Error& error : kErrors) {
    if (error.code == code) *text = error.*field;
  }
  return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

extern "C" CUresult cuGetErrorName(CUresult error, const char** str) {
  FAKE_CUDA_TRY(Call().Admit(__func__, Call::Needs::kNothing));
  return Describe(error, &Error::name, str);
}

extern "C" CUresult cuGetErrorString(CUresult error, const char** str) {
  FAKE_CUDA_TRY(Call().Admit(__func__, Call::Needs::kNothing));
  return Describe(error, &Error::description, str);
}

}  // namespace fake_cuda
