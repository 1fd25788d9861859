// Streams, events and capture.

#include <thread>
#include <utility>

#include "tests/fake_cuda/testing.h"

namespace fake_cuda {
namespace {

// Records an event and returns whether it is complete.
CUresult RecordAndQuery(CUstream stream) {
  CUevent event = MakeEvent();
  EXPECT_CU_OK(cuEventRecord(event, stream));
  return cuEventQuery(event);
}

// Runs `action` on a new thread, in the first device's context.
CUresult OnAnotherThread(
    const std::function<CUresult()>& action,
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
  CUresult result = CUDA_ERROR_UNKNOWN;
  std::thread([&] {
    Enter();
    EXPECT_CU_OK(cuThreadExchangeStreamCaptureMode(&mode));
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
    result = action();
  }).join();
  return result;
}

CUresult EndCapture(CUstream stream) {
  CUgraph graph = nullptr;
  const CUresult result = cuStreamEndCapture(stream, &graph);
  EXPECT_EQ(cuGraphDestroy(graph) == CUDA_SUCCESS, result == CUDA_SUCCESS);
  return result;
}

DRIVER_TEST(Streams, RunInOrderAndIndependently) {
  Enter();
  const CUdeviceptr address = Allocate();
  EXPECT_CU_OK(Write(address, 1));
  CUstream stream = MakeStream();
  Gate gate(stream);
  EXPECT_CU_OK(cuMemsetD32Async(address, 2, 1, stream));
  EXPECT_CU_OK(cuMemsetD8Async(address, 3, 4, stream));
  EXPECT_CU(cuStreamQuery(stream), NOT_READY);
  EXPECT_EQ(Read(address), 1U);
  EXPECT_CU_OK(cuStreamDestroy(stream));
  EXPECT_CU(cuStreamQuery(stream), INVALID_HANDLE);
  gate.Open();
  EXPECT_CU_OK(cuCtxSynchronize());
  EXPECT_EQ(Read(address), 0x03030303U);
}

DRIVER_TEST(Streams, LegacyStreamIsOrderedWithBlockingOnes) {
  Enter();
  const CUdeviceptr address = Allocate();
  for (CUstream blocking :
       {MakeStream(CU_STREAM_DEFAULT), CU_STREAM_PER_THREAD}) {
    for (const auto& [first, second] : {std::pair(blocking, CU_STREAM_LEGACY),
                                        std::pair(CUstream{}, blocking)}) {
      EXPECT_CU_OK(Write(address, 0));
      Gate gate(first);
      EXPECT_CU_OK(cuMemsetD32Async(address, 1, 1, first));
      EXPECT_CU_OK(cuMemsetD32Async(address, 2, 1, second));
      EXPECT_EQ(Read(address, MakeStream()), 0U);
      EXPECT_CU(cuStreamQuery(second), NOT_READY);
      gate.Open();
      EXPECT_EQ(Read(address), 2U);
    }
  }
}

DRIVER_TEST(Streams, EachThreadHasItsOwnDefault) {
  Enter();
  const Gate gate(CU_STREAM_PER_THREAD);
  EXPECT_CU(cuStreamQuery(CU_STREAM_PER_THREAD), NOT_READY);
  EXPECT_CU_OK(
      OnAnotherThread([] { return cuStreamQuery(CU_STREAM_PER_THREAD); }));
}

DRIVER_TEST(Streams, OnlyRegisteredMemoryIsCopiedLate) {
  Enter();
  const CUdeviceptr address = Allocate();
  uint32_t pageable = 1;
  uint32_t pinned[2] = {1, 0};
  EXPECT_CU_OK(cuMemHostRegister(pinned, sizeof(pinned), 0));
  Gate gate(nullptr);
  EXPECT_CU_OK(cuMemcpyHtoDAsync(address, &pageable, 4, nullptr));
  EXPECT_CU_OK(cuMemcpyHtoDAsync(address + 4, &pinned[0], 4, nullptr));
  EXPECT_CU_OK(cuMemcpyDtoHAsync(&pinned[1], address, 4, nullptr));
  pageable = pinned[0] = 2;
  EXPECT_NE(Read(address, MakeStream()), 1U);
  EXPECT_EQ(pinned[1], 0U);
  gate.Open();
  EXPECT_EQ(Read(address + 4), 2U);
  EXPECT_EQ(pinned[1], 1U);
}

DRIVER_TEST(Streams, HostFunctionsCannotCallInAndAreSkippedAfterAFault) {
  Enter();
  const auto call_in = [](void* result) {
    *static_cast<CUresult*>(result) = cuCtxSynchronize();
  };
  CUresult before = CUDA_ERROR_UNKNOWN;
  CUresult after = CUDA_ERROR_UNKNOWN;
  Gate gate(nullptr);
  EXPECT_CU_OK(cuLaunchHostFunc(nullptr, call_in, &before));
  EXPECT_CU_OK(cuMemsetD8Async(0, 0, 1, nullptr));
  EXPECT_CU_OK(cuLaunchHostFunc(nullptr, call_in, &after));
  gate.Open();
  EXPECT_CU(cuCtxSynchronize(), ILLEGAL_ADDRESS);
  EXPECT_CU_OK(cuDevicePrimaryCtxRelease(0));
  EXPECT_CU(before, NOT_PERMITTED);
  EXPECT_CU(after, UNKNOWN);
}

DRIVER_TEST(Events, WaitsBindToTheLatestRecord) {
  Enter();
  CUevent event = MakeEvent();
  EXPECT_CU_OK(cuEventQuery(event));
  CUstream producer = MakeStream();
  CUstream consumer = MakeStream();
  Gate gate(producer);
  EXPECT_CU_OK(cuEventRecord(event, producer));
  EXPECT_CU(cuEventQuery(event), NOT_READY);
  EXPECT_CU_OK(cuStreamWaitEvent(consumer, event, 0));
  EXPECT_CU_OK(cuEventRecord(event, MakeStream()));
  EXPECT_CU_OK(cuEventSynchronize(event));
  EXPECT_CU_OK(cuEventDestroy(event));
  EXPECT_CU(cuEventDestroy(event), INVALID_HANDLE);
  EXPECT_CU(cuStreamQuery(consumer), NOT_READY);
  const Gate later(producer);
  gate.Open();
  EXPECT_CU_OK(cuStreamSynchronize(consumer));
}

DRIVER_TEST(Events, AreRecordedInTheirContextButAwaitedAnywhere) {
  Enter(0);
  CUevent event = MakeEvent();
  Enter(1);
  EXPECT_CU(cuEventRecord(event, nullptr), INVALID_HANDLE);
  EXPECT_CU_OK(cuStreamWaitEvent(nullptr, event, 0));
  EXPECT_CU(cuEventCreate(&event, CU_EVENT_INTERPROCESS), INVALID_VALUE);
}

DRIVER_TEST(Capture, SwallowsWork) {
  Enter();
  const CUdeviceptr address = Allocate();
  EXPECT_CU_OK(Write(address, 1));
  CUstream stream = MakeStream();
  EXPECT_CU(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL),
            STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_CU_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL),
            ILLEGAL_STATE);
  EXPECT_CU_OK(cuMemsetD32Async(address, 2, 1, stream));
  EXPECT_CU(OnAnotherThread([&] { return EndCapture(stream); }),
            STREAM_CAPTURE_WRONG_THREAD);
  EXPECT_CU_OK(EndCapture(stream));
  EXPECT_EQ(Read(address, stream), 1U);
}

DRIVER_TEST(Capture, IsRuinedByConflictsEvenWhenRelaxed) {
  Enter();
  CUstream stream = MakeStream(CU_STREAM_DEFAULT);
  CUevent outside = MakeEvent();
  EXPECT_CU_OK(cuEventRecord(outside, nullptr));
  const std::pair<std::function<CUresult()>, CUresult> conflicts[] = {
      {cuCtxSynchronize, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED},
      {[&] { return cuStreamSynchronize(stream); },
       CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED},
      {[&] { return cuEventRecord(outside, nullptr); },
       CUDA_ERROR_STREAM_CAPTURE_IMPLICIT},
      {[&] { return cuStreamWaitEvent(stream, outside, 0); },
       CUDA_ERROR_STREAM_CAPTURE_ISOLATION},
      {[&] { return RecordAndQuery(stream); }, CUDA_ERROR_CAPTURED_EVENT},
  };
  for (const auto& [action, error] : conflicts) {
    EXPECT_CU_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_EQ(OnAnotherThread(action, CU_STREAM_CAPTURE_MODE_RELAXED), error);
    EXPECT_CU(cuEventRecord(outside, stream), STREAM_CAPTURE_INVALIDATED);
    EXPECT_CU(EndCapture(stream), STREAM_CAPTURE_INVALIDATED);
  }
}

DRIVER_TEST(Capture, ModesDecideWhoMayMakeUnsafeCalls) {
  Enter();
  CUstream stream = MakeStream();
  CUstream other = MakeStream();
  CUevent event = MakeEvent();
  CUdeviceptr address = 0;
  const std::function<CUresult()> unsafe_calls[] = {
      [&] { return cuStreamSynchronize(other); },
      [&] { return cuStreamQuery(other); },
      [&] { return cuEventSynchronize(event); },
      [&] { return cuEventQuery(event); },
      [&] { return cuMemAlloc(&address, 1); },
      [&] { return cuMemFree(0); },
  };
  for (const auto& action : unsafe_calls) {
    EXPECT_CU_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_CU_OK(OnAnotherThread(action, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_CU_OK(EndCapture(stream));

    EXPECT_CU_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_CU(OnAnotherThread(action), STREAM_CAPTURE_UNSUPPORTED);
    EXPECT_CU(EndCapture(stream), STREAM_CAPTURE_INVALIDATED);

    EXPECT_CU_OK(
        cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    EXPECT_CU_OK(OnAnotherThread(action));
    EXPECT_CU(action(), STREAM_CAPTURE_UNSUPPORTED);
    EXPECT_CU(EndCapture(stream), STREAM_CAPTURE_INVALIDATED);
  }
}

}  // namespace
}  // namespace fake_cuda
