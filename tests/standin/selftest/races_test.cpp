// Each verdict on ordering must be the same under every schedule.
#include "standin/selftest/fixture.hpp"

namespace standin {
namespace {

class Races : public Fixture, public testing::WithParamInterface<int> {
 protected:
  void SetUp() override {
    Fixture::SetUp();
    if (GetParam() != 0) standin_schedule_random(GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(Schedules, Races, testing::Values(0, 1, 2), [](const auto& seed) {
  return seed.param == 0 ? "Late" : "Random" + std::to_string(seed.param);
});

TEST_P(Races, ReadOnAnotherStreamRacesWithAnUpload) {
  upload(a);
  read(b);
  EXPECT_TRUE(caught("is not ordered after the write by cuMemcpyHtoDAsync"));
}

TEST_P(Races, RefillRacesWithAReadThatWasNotAwaited) {
  upload(a);
  EXPECT_OK(cuStreamWaitEvent(b, recorded_on(a), 0));
  read(b);
  EXPECT_EQ(take_violations(), "");
  upload(a);
  EXPECT_TRUE(caught("is not ordered after the read by standin_step"));
}

TEST_P(Races, TwoWritesRace) {
  upload(a);
  standin_fill(b, device + kBytes - 1, 1, 0);
  EXPECT_TRUE(caught("race: the write of bytes [4095, 4096)"));
}

TEST_P(Races, NeighbouringRangesAndSharedReadsDoNotRace) {
  standin_fill(a, device, 100, 1);
  standin_fill(b, device + 100, kBytes - 100, 2);
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_OK(cuStreamSynchronize(b));
  read(a);
  read(b);
}

TEST_P(Races, AWriteMustFollowEveryReader) {
  upload(a);
  EXPECT_OK(cuStreamSynchronize(a));
  read(a);
  read(b);
  upload(b);
  EXPECT_TRUE(caught("race"));
}

TEST_P(Races, OrderPassesThroughAThirdStream) {
  CUstream middle = new_stream();
  upload(a);
  EXPECT_OK(cuStreamWaitEvent(middle, recorded_on(a), 0));
  EXPECT_OK(cuStreamWaitEvent(b, recorded_on(middle), 0));
  read(b);
}

TEST_P(Races, AnEventCoversOnlyWorkBeforeItsRecord) {
  CUevent early = recorded_on(a);
  upload(a);
  EXPECT_OK(cuStreamWaitEvent(b, early, 0));
  EXPECT_OK(cuEventSynchronize(early));
  read(b);
  EXPECT_TRUE(caught("race"));
}

TEST_P(Races, AWaitBeforeTheRecordOrdersNothing) {
  CUevent event = new_event();
  upload(a);
  EXPECT_OK(cuEventQuery(event));
  EXPECT_OK(cuStreamWaitEvent(b, event, 0));
  EXPECT_OK(cuEventRecord(event, a));
  read(b);
  EXPECT_TRUE(caught("race"));
}

TEST_P(Races, AWaitOutlivesRerecordingAndDestruction) {
  upload(a);
  CUevent event = recorded_on(a);
  EXPECT_OK(cuStreamWaitEvent(b, event, 0));
  EXPECT_OK(cuEventRecord(event, new_stream()));
  EXPECT_OK(cuEventDestroy(event));
  EXPECT_OK(cuStreamDestroy(a));
  new_stream();
  read(b);
  EXPECT_OK(cuStreamSynchronize(b));
  EXPECT_EQ(standin_count("h2d_bytes_done"), kBytes);
}

TEST_P(Races, CompletionSeenByTheHostGivesOrder) {
  upload(a);
  EXPECT_OK(poll(recorded_on(a)));
  read(b);
  EXPECT_OK(cuEventSynchronize(recorded_on(b)));
  upload(a);
}

TEST_P(Races, CompletionThatTheHostDidNotSeeGivesNoOrder) {
  upload(a);
  standin_step_result(standin_step(a, device, kBytes));
  standin_drain();
  read(b);
  EXPECT_TRUE(caught("race"));
}

TEST_P(Races, AFailedQueryGivesNoOrder) {
  upload(a);
  standin_gate(a);
  EXPECT_EQ(poll(recorded_on(a)), CUDA_ERROR_NOT_READY);
  read(b);
  EXPECT_TRUE(caught("race"));
}

TEST_P(Races, TheLegacyStreamOrdersBlockingStreamsOnly) {
  upload(new_stream(CU_STREAM_DEFAULT));
  read(nullptr);
  upload(CU_STREAM_PER_THREAD);
  read(CU_STREAM_LEGACY);
  EXPECT_EQ(take_violations(), "");
  upload(a);
  EXPECT_TRUE(caught("on the legacy stream of device 0"));
}

TEST_P(Races, PerThreadStreamsOfTwoThreadsAreUnordered) {
  upload(CU_STREAM_PER_THREAD);
  on_another_thread([&] { upload(CU_STREAM_PER_THREAD); }).get();
  EXPECT_TRUE(caught("race"));
}

TEST_P(Races, PinnedMemoryIsCheckedToo) {
  CUdeviceptr other = 0;
  EXPECT_OK(cuMemAlloc(&other, kBytes));
  standin_fill(a, other, kBytes, 1);
  EXPECT_OK(cuMemcpyDtoHAsync(pinned, other, kBytes, a));
  upload(b);
  EXPECT_TRUE(caught("pinned range"));
}

TEST_P(Races, ChangingAPinnedSourceBeforeItsCopyRunsIsCaught) {
  standin_hold_uploads(1);
  upload(a);
  pinned[kBytes / 2] = 1;
  standin_hold_uploads(0);
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_TRUE(caught("changed before the copy ran"));
}

TEST_P(Races, AnOrderedDownloadMayChangeAPinnedSource) {
  standin_fill(a, device, kBytes, 9);
  EXPECT_OK(cuMemcpyDtoHAsync(pinned, device, kBytes, a));
  upload(a);
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_EQ(pinned[0], 9);
}

TEST_P(Races, FreeingNeedsCompletionSeenByTheHost) {
  upload(a);
  standin_drain();
  EXPECT_OK(cuMemFree(device));
  EXPECT_TRUE(caught("cuMemFree: releases the 4096-byte device allocation"));
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_OK(cuMemFreeHost(pinned));
}

TEST_P(Races, FreeingASourceWithItsCopyPendingIsCaughtAndHarmless) {
  upload(a);
  EXPECT_OK(cuMemFreeHost(pinned));
  EXPECT_TRUE(caught("before the host has seen cuMemcpyHtoDAsync"));
}

TEST_P(Races, AnOldAccessIsRememberedAmongManyNewOnes) {
  standin_fill(a, device, 1, 0);
  for (std::size_t offset = 1; offset < kBytes; ++offset) {
    standin_fill(b, device + offset, 1, 0);
    EXPECT_OK(cuStreamSynchronize(b));
  }
  read(b);
  EXPECT_TRUE(caught("race"));
}

}  // namespace
}  // namespace standin
