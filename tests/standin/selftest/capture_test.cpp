// What a graph capture forbids, and to whom.
#include "standin/selftest/fixture.hpp"

namespace standin {
namespace {

class Capture : public Fixture {
 protected:
  static void begin(CUstream stream, CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
    EXPECT_OK(cuStreamBeginCapture(stream, mode));
  }

  static CUresult end(CUstream stream) {
    CUgraph graph = nullptr;
    return cuStreamEndCapture(stream, &graph);
  }

  [[nodiscard]] CUresult query_elsewhere(CUevent event, CUstreamCaptureMode mode) const {
    const auto query = [event, mode] {
      CUstreamCaptureMode previous = mode;
      EXPECT_OK(cuThreadExchangeStreamCaptureMode(&previous));
      EXPECT_EQ(previous, CU_STREAM_CAPTURE_MODE_GLOBAL);
      return cuEventQuery(event);
    };
    return on_another_thread(query).get();
  }
};

TEST_F(Capture, CapturedWorkDoesNotRun) {
  begin(a);
  CUstreamCaptureStatus status{};
  EXPECT_OK(cuStreamIsCapturing(a, &status));
  EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
  upload(a);
  EXPECT_OK(end(a));
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_EQ(standin_count("h2d_bytes_done"), 0U);
}

TEST_F(Capture, AnUnsafeCallOnAnotherThreadRuinsAGlobalCapture) {
  begin(a);
  EXPECT_EQ(query_elsewhere(new_event(), CU_STREAM_CAPTURE_MODE_GLOBAL),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_TRUE(caught("not relaxed"));
  EXPECT_EQ(end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, ARelaxedThreadLeavesItIntact) {
  begin(a);
  EXPECT_OK(query_elsewhere(new_event(), CU_STREAM_CAPTURE_MODE_RELAXED));
  EXPECT_OK(end(a));
}

TEST_F(Capture, AThreadLocalCaptureBindsOnlyItsOwnThread) {
  begin(a, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  EXPECT_OK(query_elsewhere(new_event(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc(&address, 1), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_TRUE(caught("cuMemAlloc: ruins"));
  EXPECT_EQ(end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, ACapturedEventCannotBeQueriedEvenWhenRelaxed) {
  begin(a);
  EXPECT_EQ(query_elsewhere(recorded_on(a), CU_STREAM_CAPTURE_MODE_RELAXED),
            CUDA_ERROR_CAPTURED_EVENT);
  EXPECT_TRUE(caught("captured event"));
  EXPECT_EQ(end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, ACaptureCannotWaitForOutsideWork) {
  begin(a);
  EXPECT_EQ(cuStreamWaitEvent(a, recorded_on(b), 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  EXPECT_TRUE(caught("from outside"));
  EXPECT_EQ(end(a), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, CapturingABlockingStreamBarsTheLegacyStream) {
  CUstream blocking = new_stream(CU_STREAM_DEFAULT);
  begin(blocking);
  CUstreamCaptureStatus status{};
  EXPECT_EQ(cuStreamIsCapturing(nullptr, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_OK(end(blocking));
}

}  // namespace
}  // namespace standin
