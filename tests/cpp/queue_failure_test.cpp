// A queue under faults, full memory, stalled uploads and awkward callers.
#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <tuple>

#include "queue_support.hpp"

namespace forebay::detail {
namespace {

// A resident queue uploads each sample of this size by itself.
constexpr std::size_t kStagedBatch = 4 * kMiB;

class QueueTrouble : public WithRuntime {
 protected:
  void TearDown() override {
    queue.reset();
    WithRuntime::TearDown();
  }

  void make(std::int64_t capacity, std::size_t payload_bytes, QueueOptions options = {}) {
    width = payload_bytes;
    options.example = Samples::fields(width);
    queue = RowQueue::open(*runtime, capacity, options);
  }

  void put(std::uint64_t first, std::size_t count, const Wait& wait = Wait(kTimeout)) const {
    std::size_t stored = 0;
    queue->put("put", Samples(ids_from(first, count), width).all(), true, wait, stored);
  }

  [[nodiscard]] Batch get(std::size_t count) const {
    return queue->claim("get", {count}, Wait(kTimeout)).deliver(nullptr, true);
  }

  void expect_next(std::uint64_t first, std::size_t count) {
    const Batch batch = get(count);
    EXPECT_EQ(ids_in(batch), ids_from(first, count));
    step(nullptr, batch[1].data, Samples(ids_from(first, count), width).payloads);
  }

  [[nodiscard]] bool a_put_waits() const {
    return eventually([&] { return queue->lane().stats().producer_wait_s > 0; });
  }

  std::shared_ptr<RowQueue> queue;
  std::size_t width = 0;
};

TEST_F(QueueTrouble, ClaimsGivenBackInAnyOrderReturnToTheirPlaces) {
  make(8, kBig, {.device = Device::cuda(0), .batch_size = 3});
  put(0, 7);
  queue->close({});
  Claim first = queue->claim("get", {2}, {});
  Claim second = queue->claim("get", {3}, {});
  Claim third = queue->claim("get", {2}, {});
  EXPECT_THROW(std::ignore = queue->claim("get", {1}, Wait(kAtOnce)), Timeout) << "and not Closed";
  second.give_back();
  first.give_back();
  third.give_back();
  expect_next(0, 7);
}

TEST_F(QueueTrouble, AnUploadRefusedForLackOfMemoryIsTriedAgain) {
  for (const bool resident : {false, true}) {
    queue.reset();
    restart();
    standin_set_device_memory(1);
    make(8, kBig, {.device = Device::cuda(0), .batch_size = 2, .resident = resident});
    put(0, 4);
    for (int i = 0; i < 3; ++i) EXPECT_THROW(std::ignore = get(2), OutOfMemory);
    EXPECT_EQ(queue->size(), 4U);
    standin_set_device_memory(kGiB);
    expect_next(0, 2);
    expect_next(2, 2);
    check_steps();
  }
}

TEST_F(QueueTrouble, AFaultWhileAResidentUploadSettlesFailsEveryGet) {
  make(8, kBig, {.device = Device::cuda(0), .resident = true});
  put(0, 1);
  standin_fail("cuEventSynchronize", CUDA_ERROR_ILLEGAL_ADDRESS, 0, 1);
  for (int i = 0; i < 3; ++i) EXPECT_THROW(std::ignore = get(1), DeviceError);
  standin_reset();
}

TEST_F(QueueTrouble, APutNeverWaitsForRoomOnAGpuThatFailedBeforeTheQueueWasMade) {
  const auto earlier = open(1, 0, true);
  standin_fail("cuMemcpyHtoDAsync", CUDA_ERROR_UNKNOWN, 0, 1);
  detail::put(*earlier, {noise(1, 8)});
  EXPECT_THROW(take(*earlier), DeviceError);

  make(1, kBig, {.device = Device::cuda(0), .batch_size = 1});
  put(0, 1);
  EXPECT_THROW(put(1, 1), DeviceError);
}

TEST_F(QueueTrouble, ACancelWakesAPutThatWaitsForUploads) {
  make(Queue::kUnbounded, kStagedBatch, {.device = Device::cuda(0), .resident = true});
  standin_hold_uploads(1);
  const Background producer(
      [&] { EXPECT_THROW(for (int id = 0; id < 5; ++id) put(id, 1, {}), Closed); });
  EXPECT_TRUE(a_put_waits());
  queue->close({.cancel = true});
  EXPECT_TRUE(eventually([&] { return !producer.is_running(); }));
  standin_hold_uploads(0);
}

TEST_F(QueueTrouble, APutThrowsOnceOnlyItsOwnReservationCanMakeRoom) {
  struct Sleeper : WaitHooks {
    void slow_work_begins() override { is_waiting = true; }
    [[nodiscard]] bool wants_checks() const override { return false; }
    void check() override {}
    std::atomic<bool> is_waiting = false;
  } sleeper;

  make(4, 8);
  put(0, 2);
  const auto reservation = queue->reserve(2, {});
  const Background rival([&] { put(2, 2); });
  EXPECT_TRUE(a_put_waits());
  const Background consumer([&] {
    EXPECT_TRUE(eventually([&] { return sleeper.is_waiting.load(); }));
    std::ignore = get(2);
  });
  EXPECT_TRUE(
      mentions(message_of<Error>([&] { put(4, 1, Wait(kTimeout, &sleeper)); }), "own reservation"));
}

TEST_F(QueueTrouble, AnImpossibleReservationFailsWithoutWaiting) {
  make(1, 8);
  put(0, 1);
  for (const std::size_t count : {std::size_t{1} << 40U, SIZE_MAX / 2, SIZE_MAX}) {
    EXPECT_THROW(std::ignore = queue->reserve(count, Wait(kAtOnce)), OutOfMemory);
  }
  make(1, 8, {.batch_size = SIZE_MAX});
  EXPECT_THROW(put(0, 1), OutOfMemory);
}

TEST_F(QueueTrouble, ReservationsAbandonedBehindAnOpenOneHoldNoMemory) {
  make(2, kBig);
  const auto open = queue->reserve(1, {});
  for (int i = 0; i < 50; ++i) queue->reserve(1, {})->abandon();
  EXPECT_LE(runtime->memory_stats().host_allocations, 4U);
}

TEST_F(QueueTrouble, ABatchFromTheMiddleOfAChunkIsAligned) {
  make(1, 3);
  for (std::uint64_t id = 0; id < 3; ++id) {
    put(id, 1);
    const Batch batch = get(1);
    EXPECT_TRUE(holds(batch[1], Samples({id}, width).payloads));
    for (const Array& array : batch) {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(array.data) % kLeafAlignment, 0U);
    }
  }
}

TEST_F(QueueTrouble, NoLaneWaitsForSlotsThatAFailedReclaimHasLost) {
  SlotPool slots(gpu(), [] {});
  const auto account = std::make_shared<std::atomic<std::size_t>>(0);
  SlotUse("test", slots.acquire(kBig, account), nullptr).finish();
  EXPECT_EQ(*account, 1U);
  standin_fail("cuEventQuery", CUDA_ERROR_UNKNOWN, 0, 1);
  EXPECT_THROW(slots.reclaim(), DeviceError);
  EXPECT_EQ(*account, 0U);
}

class QueueFaults : public QueueTrouble,
                    public testing::WithParamInterface<std::tuple<CUresult, bool>> {
 protected:
  // A Timeout here would be a hang.
  void run() {
    std::size_t stored = 0;
    std::size_t taken = 0;
    for (const std::size_t wanted : {2, 1, 3, 2}) {
      try {
        put(stored, 2);
        stored += 2;
        const std::size_t count = std::min(wanted, stored - taken);
        EXPECT_EQ(ids_in(get(count)), ids_from(taken, count));
        taken += count;
      } catch (const DeviceError&) {
        EXPECT_EQ(queue->size(), stored - taken);
      }
    }
  }
};

TEST_P(QueueFaults, AtAnyDriverCallNeverHangOrLoseASample) {
  const auto [fault, resident] = GetParam();
  for (int skip = 0; !HasFailure(); ++skip) {
    SCOPED_TRACE(skip);
    standin_reset();
    restart();
    make(8, kKiB, {.device = Device::cuda(0), .batch_size = 2, .resident = resident});
    const std::uint64_t before = standin_count("calls");
    standin_fail("*", fault, skip, 1);
    // A thread of its own, since the call that restores a context may be the one to fail.
    std::thread([&] { EXPECT_NO_THROW(run()); }).join();
    queue.reset();
    runtime.reset();
    EXPECT_EQ(take_violations(), "");
    if (standin_count("calls") <= before + skip) break;
  }
}

constexpr std::array kFaultNames{"Once", "OnceResident", "Sticky", "StickyResident"};

INSTANTIATE_TEST_SUITE_P(Trouble, QueueFaults,
                         testing::Combine(testing::Values(CUDA_ERROR_UNKNOWN,
                                                          CUDA_ERROR_ILLEGAL_ADDRESS),
                                          testing::Bool()),
                         [](const auto& test) { return kFaultNames.at(test.index); });

}  // namespace
}  // namespace forebay::detail
