// When work runs, and when calls block.
#include <malloc.h>

#include <vector>

#include "standin/selftest/fixture.hpp"

namespace standin {
namespace {

using Schedule = Fixture;

TEST_F(Schedule, LateWorkRunsOnlyWhenSomethingNeedsIt) {
  upload(a);
  CUevent first = recorded_on(a);
  upload(a);
  EXPECT_OK(cuStreamSynchronize(b));
  EXPECT_EQ(standin_count("h2d_bytes_done"), 0U);
  EXPECT_OK(cuEventSynchronize(first));
  EXPECT_EQ(standin_count("h2d_bytes_done"), kBytes);
  EXPECT_EQ(standin_count("max_h2d_queued_bytes"), 2 * kBytes);
}

TEST_F(Schedule, ADownloadIsInvisibleUntilAwaited) {
  standin_fill(a, device, kBytes, 7);
  EXPECT_OK(cuMemcpyDtoHAsync(pinned, device, kBytes, a));
  EXPECT_NE(pinned[0], 7);
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_EQ(pinned[0], 7);
}

TEST_F(Schedule, PollingSeesWorkPendingAndThenComplete) {
  CUevent event = recorded_on(a);
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  EXPECT_OK(poll(event));

  upload(a);
  EXPECT_EQ(cuStreamQuery(a), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuStreamQuery(a), CUDA_ERROR_NOT_READY);
  EXPECT_OK(cuStreamQuery(a));
}

TEST_F(Schedule, ASeedDecidesTheProgress) {
  const auto progress = [&](std::uint64_t seed) {
    standin_reset();
    standin_schedule_random(seed);
    std::vector<std::uint64_t> done;
    for (int i = 0; i < 50; ++i) {
      upload(a);
      done.push_back(standin_count("h2d_bytes_done"));
    }
    return done;
  };
  EXPECT_EQ(progress(1), progress(1));
  EXPECT_NE(progress(1), progress(2));
}

TEST_F(Schedule, AGateBlocksItsWaitersAndNobodyElse) {
  const auto gate = standin_gate(a);
  EXPECT_OK(cuStreamWaitEvent(b, recorded_on(a), 0));
  auto waiter = on_another_thread([&] { return cuStreamSynchronize(b); });
  standin_drain();
  EXPECT_TRUE(is_blocked(waiter));
  EXPECT_OK(cuEventSynchronize(recorded_on(new_stream())));
  standin_open(gate);
  EXPECT_OK(waiter.get());
}

TEST_F(Schedule, HoldingUploadsStopsOnlyUploads) {
  standin_hold_uploads(1);
  standin_fill(b, device, kBytes, 0);
  EXPECT_OK(cuStreamSynchronize(b));
  upload(a);
  auto waiter = on_another_thread([&] { return cuStreamSynchronize(a); });
  EXPECT_TRUE(is_blocked(waiter));
  standin_hold_uploads(0);
  EXPECT_OK(waiter.get());
}

TEST_F(Schedule, ResetWakesBlockedCalls) {
  standin_gate(nullptr);
  auto waiter = on_another_thread([&] { return cuStreamSynchronize(nullptr); });
  EXPECT_TRUE(is_blocked(waiter));
  standin_reset();
  EXPECT_OK(waiter.get());
}

TEST_F(Schedule, AStepChecksumsWhatItSawInStreamOrder) {
  std::strcpy(pinned, "123456789");
  upload(a);
  const auto ticket = standin_step(a, device, 9);
  standin_fill(a, device, kBytes, 0);
  standin_drain();
  EXPECT_EQ(standin_step_result(ticket), 0xCBF43926U);  // CRC-32's published check value.
}

TEST_F(Schedule, WaitingOnAnEventThatWouldSpinIsCaught) {
  EXPECT_OK(cuEventSynchronize(new_event(CU_EVENT_DISABLE_TIMING)));
  EXPECT_TRUE(caught("lacks CU_EVENT_BLOCKING_SYNC"));
}

TEST_F(Schedule, ElapsedTimeNeedsCompleteTimingEvents) {
  float milliseconds = -1;
  CUevent untimed = new_event(CU_EVENT_DISABLE_TIMING);
  EXPECT_OK(cuEventRecord(untimed, a));
  CUevent start = recorded_on(a);
  CUevent end = recorded_on(a);
  EXPECT_EQ(cuEventElapsedTime(&milliseconds, start, end), CUDA_ERROR_NOT_READY);
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_EQ(cuEventElapsedTime(&milliseconds, untimed, end), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(cuEventElapsedTime(&milliseconds, start, new_event()), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_OK(cuEventElapsedTime(&milliseconds, start, end));
  EXPECT_GE(milliseconds, 0);
}

TEST_F(Schedule, ThreadsWithTheirOwnStreamsAndRangesDoNotInterfere) {
  standin_schedule_random(3);
  std::vector<std::future<void>> threads;
  for (std::size_t offset = 0; offset < kBytes; offset += 1024) {
    threads.push_back(on_another_thread([this, offset] {
      CUstream stream = new_stream();
      char* slab = pinned + offset;
      for (char value = 0; value < 100; ++value) {
        slab[0] = value;
        EXPECT_OK(cuMemcpyHtoDAsync(device + offset, slab, 1, stream));
        EXPECT_OK(cuMemcpyDtoHAsync(slab + 1, device + offset, 1, stream));
        EXPECT_OK(cuStreamSynchronize(stream));
        EXPECT_EQ(slab[1], value);
      }
    }));
  }
  for (auto& thread : threads) thread.get();
}

// Under a sanitizer, mallinfo2 sees no allocations and only the verdicts are tested.
TEST_F(Schedule, ALongRunOfRaggedBatchesStaysSmall) {
  constexpr std::size_t kBatches = 100'000;
  CUevent event = new_event();
  const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  std::size_t warm = 0;
  for (std::size_t batch = 0; batch < kBatches; ++batch) {
    if (batch == kBatches / 10) warm = heap();
    const std::size_t bytes = 1 + batch * 37 % kBytes;
    EXPECT_OK(cuMemcpyHtoDAsync(device, pinned, bytes, a));
    EXPECT_OK(cuEventRecord(event, a));
    EXPECT_OK(cuStreamWaitEvent(b, event, 0));
    standin_step(b, device, bytes);
    EXPECT_OK(cuEventRecord(event, b));
    // The host waits during the first half only, so the second shows that queues are bounded too.
    EXPECT_OK(batch < kBatches / 2 ? cuEventSynchronize(event) : cuStreamWaitEvent(a, event, 0));
  }
  EXPECT_LT(heap(), warm + (std::size_t{6} << 20U));
}

}  // namespace
}  // namespace standin
