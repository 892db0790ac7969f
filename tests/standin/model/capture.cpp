#include "standin/model/capture.hpp"

#include <utility>

namespace standin {
namespace {

bool ongoing(const std::shared_ptr<Capture>& capture) {
  return capture && capture->status != CU_STREAM_CAPTURE_STATUS_NONE;
}

[[noreturn]] void ruin(Call& call, Capture& capture, CUresult code, std::string_view by) {
  capture.status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  call.refuse(code, "ruins the graph capture on stream ", reinterpret_cast<void*>(capture.origin),
              " by ", by);
}

Capture* capture_barring(Call& call, const Stream& stream) {
  if (stream.kind != Stream::Kind::kLegacy) return nullptr;
  for (const auto& capture : call.machine.captures) {
    if (capture->legacy_barred_on == stream.device) return capture.get();
  }
  return nullptr;
}

}  // namespace

void begin_capture(Call& call, Stream& stream, CUstreamCaptureMode mode) {
  require(stream.kind != Stream::Kind::kLegacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!ongoing(stream.capture), CUDA_ERROR_ILLEGAL_STATE);
  stream.capture = std::make_shared<Capture>(Capture{
      .origin = stream.handle(),
      .thread = std::this_thread::get_id(),
      .mode = mode,
      .legacy_barred_on = stream.kind == Stream::Kind::kBlocking ? stream.device : kNoDevice});
  call.machine.captures.push_back(stream.capture);
}

CUgraph end_capture(Call& call, Stream& stream) {
  require(ongoing(stream.capture), CUDA_ERROR_ILLEGAL_STATE);
  Capture& capture = *stream.capture;
  require(capture.origin == stream.handle(), CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  require(capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
              capture.thread == std::this_thread::get_id(),
          CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  std::erase(call.machine.captures, stream.capture);
  const auto status = std::exchange(capture.status, CU_STREAM_CAPTURE_STATUS_NONE);
  require(status == CU_STREAM_CAPTURE_STATUS_ACTIVE, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return reinterpret_cast<CUgraph>(capture.origin);  // No call takes a graph; any handle will do.
}

CUstreamCaptureStatus capture_status(Call& call, const Stream& stream) {
  require(capture_barring(call, stream) == nullptr, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  return stream.capture ? stream.capture->status : CU_STREAM_CAPTURE_STATUS_NONE;
}

void exchange_capture_mode(CUstreamCaptureMode& mode) {
  std::swap(mode, this_thread().capture_mode);
}

bool is_captured(Call& call, const Stream& stream) {
  if (Capture* capture = capture_barring(call, stream)) {
    ruin(call, *capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "using the legacy stream");
  }
  if (!ongoing(stream.capture)) return false;
  require(stream.capture->status == CU_STREAM_CAPTURE_STATUS_ACTIVE,
          CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return true;
}

bool wait_within_capture(Call& call, Stream& stream, const Recording& recording) {
  if (is_captured(call, stream)) {
    if (recording.capture != stream.capture) {
      ruin(call, *stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
           "waiting for an event from outside it");
    }
    return true;
  }
  if (!recording.capture) return false;
  require(ongoing(recording.capture), CUDA_ERROR_CAPTURED_EVENT);
  if (stream.kind == Stream::Kind::kLegacy) {
    ruin(call, *recording.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "using the legacy stream");
  }
  stream.capture = recording.capture;
  return true;
}

void check_unsafe_call(Call& call) {
  const CUstreamCaptureMode mode = this_thread().capture_mode;
  if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& capture : call.machine.captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                             : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                   mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (forbids) {
      ruin(call, *capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
           "running on a thread whose capture mode is not relaxed");
    }
  }
}

void check_host_can_await(Call& call, const Stream& stream) {
  if (is_captured(call, stream)) {
    ruin(call, *stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "awaiting captured work");
  }
}

void check_host_can_await(Call& call, const Recording& recording) {
  if (ongoing(recording.capture)) {
    ruin(call, *recording.capture, CUDA_ERROR_CAPTURED_EVENT, "awaiting a captured event");
  }
  require(!recording.capture, CUDA_ERROR_CAPTURED_EVENT);
}

}  // namespace standin
