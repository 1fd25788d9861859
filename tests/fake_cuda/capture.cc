#include "tests/fake_cuda/capture.h"

#include <utility>

#include "tests/fake_cuda/call.h"
#include "tests/fake_cuda/stream.h"

namespace fake_cuda {
namespace {

bool IsMode(CUstreamCaptureMode mode) {
  return mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
         mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL ||
         mode == CU_STREAM_CAPTURE_MODE_RELAXED;
}

// Invalidates the capture of each stream that `conflicts`, and returns `error`
// if there was one.
template <typename Predicate>
CUresult Invalidate(CUresult error, Predicate conflicts) {
  CUresult result = CUDA_SUCCESS;
  for (const Context& context : driver().contexts) {
    for (const auto& stream : context.streams) {
      if (stream->capture && conflicts(*stream)) {
        stream->capture->invalidated = true;
        result = error;
      }
    }
  }
  return result;
}

}  // namespace

CUresult CheckNoCapture(const Context& context) {
  return Invalidate(
      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
      [&](const Stream& stream) { return stream.context == &context; });
}

CUresult CheckLegacyUse(const Stream& stream) {
  if (&stream != stream.context->legacy.get()) return CUDA_SUCCESS;
  return Invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                    [&](const Stream& other) {
                      return other.context == stream.context && other.blocking;
                    });
}

CUresult CheckUnsafeCall() {
  const ThreadState& thread = ThisThread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
    return CUDA_SUCCESS;
  return Invalidate(
      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Stream& stream) {
        const Capture& capture = *stream.capture;
        if (capture.thread == thread.id)
          return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
               thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
      });
}

extern "C" CUresult cuStreamBeginCapture_v2(CUstream stream,
                                            CUstreamCaptureMode mode) {
  FAKE_CUDA_ENTER();
  std::shared_ptr<Stream> queue;
  FAKE_CUDA_TRY(FindStream(stream, queue));
  if (!IsMode(mode)) return CUDA_ERROR_INVALID_VALUE;
  if (queue == queue->context->legacy)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (queue->capture) return CUDA_ERROR_ILLEGAL_STATE;
  queue->capture = std::make_shared<Capture>(
      Capture{.mode = mode, .thread = ThisThread().id});
  return CUDA_SUCCESS;
}

extern "C" CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  FAKE_CUDA_ENTER();
  std::shared_ptr<Stream> queue;
  FAKE_CUDA_TRY(FindStream(stream, queue));
  if (graph == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *graph = nullptr;
  if (!queue->capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (queue->capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      queue->capture->thread != ThisThread().id) {
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  }
  if (std::exchange(queue->capture, nullptr)->invalidated) {
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  }
  *graph = driver().NewId<CUgraph>();
  driver().graphs.insert(*graph);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuStreamIsCapturing(CUstream stream,
                                        CUstreamCaptureStatus* status) {
  FAKE_CUDA_ENTER();
  std::shared_ptr<Stream> queue;
  FAKE_CUDA_TRY(FindStream(stream, queue));
  if (status == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (queue->capture) {
    *status = queue->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                          : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  }
  return CUDA_SUCCESS;
}

extern "C" CUresult cuGraphDestroy(CUgraph graph) {
  FAKE_CUDA_ENTER();
  return driver().graphs.erase(graph) > 0 ? CUDA_SUCCESS
                                          : CUDA_ERROR_INVALID_VALUE;
}

extern "C" CUresult cuThreadExchangeStreamCaptureMode(
    CUstreamCaptureMode* mode) {
  FAKE_CUDA_ENTER();
  if (mode == nullptr || !IsMode(*mode)) return CUDA_ERROR_INVALID_VALUE;
  std::swap(*mode, ThisThread().capture_mode);
  return CUDA_SUCCESS;
}

}  // namespace fake_cuda
