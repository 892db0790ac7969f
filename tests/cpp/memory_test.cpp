// The pools of host blocks and device slots.
#include <algorithm>
#include <atomic>
#include <deque>
#include <random>
#include <thread>

#include "support.hpp"

namespace forebay::detail {
namespace {

class Blocks : public WithRuntime {
 protected:
  void SetUp() override {
    WithRuntime::SetUp();
    pinned_before_ = standin_count("pinned_bytes");
  }

  [[nodiscard]] BlockPool& pool() const { return runtime->blocks(); }
  [[nodiscard]] Lease acquire(std::size_t bytes, Bound bound = Bound::kDevice) const {
    return pool().acquire("test", bytes, bound);
  }
  [[nodiscard]] bool pin(const Lease& block) const { return pool().pin(*block, gpu()); }

  // As the driver counts them.
  [[nodiscard]] std::size_t pinned(const char* total = "pinned_bytes") const {
    return standin_count(total) - pinned_before_;
  }

 private:
  std::size_t pinned_before_ = 0;
};

TEST_F(Blocks, OneIsReusedOnlyAfterItsLastLease) {
  Lease first = acquire(kMiB);
  const std::byte* data = first->data();
  Lease copy = first;
  first.reset();
  const Lease second = acquire(kMiB);
  EXPECT_NE(second->data(), data);
  copy.reset();
  EXPECT_EQ(acquire(kMiB - 100)->data(), data);
  EXPECT_EQ(pool().stats().host_allocations, 2U);
}

TEST_F(Blocks, ANewOneIsWithinFivePercentOfTheRequest) {
  for (const std::size_t bytes : {kBigLeafBytes + 1, 2 * kMiB + 1, 129 * kMiB + kMiB / 2}) {
    const Lease block = acquire(bytes);
    EXPECT_GE(block->size(), bytes);
    EXPECT_LE(block->size(), bytes + bytes / 20);
    block->data()[0] = block->data()[block->size() - 1] = std::byte{1};
  }
}

TEST_F(Blocks, ASmallRequestDoesNotTieUpABigOne) {
  std::ignore = acquire(16 * kMiB);
  EXPECT_EQ(acquire(kMiB)->size(), kMiB);
}

TEST_F(Blocks, TheLimitHoldsAmongThreadsAndLeavesRoomForTheRing) {
  restart(4 * kMiB);
  const auto work = [&] {
    std::deque<Lease> held;
    for (std::size_t i = 0; i < 100; ++i) {
      held.push_back(acquire((1 + i % 5) * 128 * kKiB));
      std::ignore = pin(held.back());
      if (held.size() > 4) held.pop_front();
    }
  };
  pool().change_demand(0, 16 * kMiB);
  {
    const std::jthread others[] = {std::jthread(work), std::jthread(work)};
    work();
  }
  std::vector<Lease> ring;
  for (std::size_t i = 0; i < BlockPool::kRingChunks; ++i) {
    ring.push_back(pool().acquire_ring_chunk(gpu()));
    ASSERT_NE(ring.back(), nullptr);
    EXPECT_TRUE(gpu().is_pinned(ring.back()->data(), ring.back()->size()));
  }
  EXPECT_GT(pinned("peak_pinned_bytes"), 2 * kMiB);
  EXPECT_LE(pinned("peak_pinned_bytes"), 4 * kMiB);
}

TEST_F(Blocks, ALowerLimitUnpinsIdleOnesAtOnceAndBusyOnesOnReturn) {
  pool().change_demand(0, 16 * kMiB);
  Lease busy = acquire(2 * kMiB);
  Lease chunk = pool().acquire_ring_chunk(gpu());
  ASSERT_TRUE(pin(busy) && pin(acquire(2 * kMiB)));
  pool().set_pinned_limit(kMiB);
  EXPECT_EQ(pinned(), busy->size() + chunk->size());
  EXPECT_FALSE(pin(acquire(128 * kKiB)));
  EXPECT_EQ(pool().acquire_ring_chunk(gpu()), nullptr);

  busy.reset();
  chunk.reset();
  EXPECT_TRUE(eventually([&] { return pinned() + pool().stats().pinned_bytes == 0; }));
  EXPECT_TRUE(pin(acquire(128 * kKiB)));
}

TEST_F(Blocks, AStaleOneMakesWayWithoutKeepingTheCallerWaiting) {
  restart(4 * kMiB);
  pool().change_demand(0, kGiB);
  ASSERT_TRUE(pin(acquire(2 * kMiB)));
  const Lease wanted = acquire(5 * kMiB / 2);
  standin_make_frees_wait();
  const auto gate = standin_gate(new_stream());
  EXPECT_TRUE(eventually([&] { return !pin(wanted) && standin_count("cuMemHostUnregister") > 0; }));
  standin_open(gate);
  EXPECT_TRUE(eventually([&] { return pin(wanted); }));
}

TEST_F(Blocks, RingChunksAreReused) {
  for (int i = 0; i < 10; ++i) EXPECT_NE(pool().acquire_ring_chunk(gpu()), nullptr);
  EXPECT_EQ(standin_count("cuMemHostAlloc"), 1U);
}

TEST_F(Blocks, WhatTheDriverRefusesIsNotChargedOrAskedForAgain) {
  standin_fail("cuMemHostRegister", CUDA_ERROR_NOT_SUPPORTED, 0, -1);
  standin_fail("cuMemHostAlloc", CUDA_ERROR_OUT_OF_MEMORY, 0, -1);
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(pin(acquire(kMiB)));
  EXPECT_EQ(pool().acquire_ring_chunk(gpu()), nullptr);
  EXPECT_EQ(standin_count("cuMemHostRegister"), 1U);
  EXPECT_EQ(pool().stats().pinned_bytes, 0U);
  EXPECT_EQ(pool().stats().host_bytes, kMiB);
}

TEST_F(Blocks, ALimitOfZeroPinsNothing) {
  restart(0);
  EXPECT_FALSE(pin(acquire(1)));
  EXPECT_EQ(pool().acquire_ring_chunk(gpu()), nullptr);
  EXPECT_EQ(pinned("peak_pinned_bytes"), 0U);
}

TEST_F(Blocks, AHostBoundOneIsNeverPinned) {
  ASSERT_TRUE(pin(acquire(kMiB)));
  EXPECT_FALSE(gpu().is_pinned(acquire(kMiB, Bound::kHost)->data(), 1));
}

TEST_F(Blocks, RaggedSizesReachASteadyStateInBoundedMemory) {
  constexpr std::size_t kLargest = 8 * kMiB;
  constexpr std::size_t kInUse = 4;
  pool().change_demand(0, kInUse * kLargest);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  std::deque<Lease> held;
  const auto run = [&] {
    for (int i = 0; i < 1000; ++i) {
      if (held.size() == kInUse) held.pop_front();
      held.push_back(acquire(1 + random() % kLargest));
    }
    return pool().stats().host_allocations;
  };
  const auto warm = run();
  EXPECT_LE(run() - warm, 10U);
  EXPECT_TRUE(eventually([&] { return pool().stats().host_bytes <= 3 * kInUse * kLargest; }));
}

TEST_F(Blocks, GrowingSizesDoNotPileUp) {
  std::size_t demand = 0;
  for (std::size_t bytes = kMiB; bytes <= 32 * kMiB; bytes += kMiB / 4) {
    pool().change_demand(std::exchange(demand, bytes), bytes);
    std::ignore = acquire(bytes);
    ASSERT_LE(pool().stats().idle_host_bytes, 3 * buffer_size_for(bytes));
  }
  EXPECT_TRUE(eventually([&] { return pool().stats().host_bytes <= 3 * demand; }));
}

TEST_F(Blocks, ASizeThatCannotBeHadIsAnErrorThatChangesNothing) {
  EXPECT_TRUE(mentions(message_of<OutOfMemory>([&] { std::ignore = acquire(5 * kGiB); }),
                       "test: cannot allocate 5.0 GiB"));
  BlockPool trusting(0, SIZE_MAX);
  EXPECT_THROW(std::ignore = trusting.acquire("test", kGiB * kGiB, Bound::kHost), OutOfMemory);
  EXPECT_EQ(trusting.stats().host_bytes, 0U);
  EXPECT_NE(trusting.acquire("test", 1, Bound::kHost), nullptr);
}

TEST_F(Blocks, IdleMemoryIsGivenBackExceptWhatAnOpenPipelineWants) {
  BlockPool wanted(0, kGiB);
  wanted.change_demand(0, kMiB);
  std::ignore = wanted.acquire("test", kMiB, Bound::kHost);
  {
    const auto lane = open();
    put(*lane, {noise(1, kMiB)});
    take(*lane);
    std::ignore = pool().acquire_ring_chunk(gpu());
  }
  EXPECT_TRUE(eventually([&] {
    const MemoryStats stats = runtime->memory_stats();
    return stats.host_bytes + stats.pinned_bytes + stats.device_bytes + pinned() == 0;
  }));
  EXPECT_EQ(wanted.stats().idle_host_bytes, kMiB);
}

TEST_F(Blocks, WhatSlowStepsLeftIdleOutlastsTheGapBetweenTwoEpochs) {
  for (int epoch = 0; epoch < 2; ++epoch) {
    {
      const auto lane = open();
      put(*lane, {noise(1, kMiB)});
      take(*lane);
      if (epoch == 0) std::this_thread::sleep_for(kIdleLifetime + std::chrono::milliseconds(600));
    }
    EXPECT_TRUE(stays(
        [] { return standin_count("cuMemFree") + standin_count("cuMemHostUnregister") == 0; }));
  }
}

class Slots : public WithRuntime {
 protected:
  void SetUp() override {
    WithRuntime::SetUp();
    pool_ = std::make_unique<SlotPool>(gpu(), [] {});
  }

  void TearDown() override {
    pool_.reset();
    WithRuntime::TearDown();
  }

  std::shared_ptr<Slot> acquire() { return pool_->acquire(kKiB, draining_); }
  [[nodiscard]] bool has_spare() const { return pool_->has_spare(); }

  // The stand-in runs an event's work on the third query, if no gate is in the way.
  bool is_reclaimed() {
    for (int i = 0; i < 3; ++i) pool_->reclaim();
    return *draining_ == 0;
  }

 private:
  std::unique_ptr<SlotPool> pool_;
  SlotPool::Draining draining_ = std::make_shared<std::atomic<std::size_t>>(0);
};

TEST_F(Slots, OneThatNobodyReadIsNotReusedUntilItsWriteEnds) {
  Stream stream = new_stream();
  const auto gate = standin_gate(stream);
  auto slot = acquire();
  const DeviceAddress address = slot->address();
  slot->written = gpu().record(stream);
  slot.reset();
  EXPECT_FALSE(is_reclaimed());
  standin_open(gate);
  EXPECT_TRUE(is_reclaimed());
  EXPECT_EQ(acquire()->address(), address);
}

TEST_F(Slots, OneIsNotReusedUntilEveryStreamHasFinishedWithIt) {
  Stream slow = new_stream();
  const auto gate = standin_gate(slow);
  {
    const auto slot = acquire();
    const SlotUse last("test", slot, new_stream());
    const SlotUse first("test", slot, slow);
  }
  EXPECT_FALSE(is_reclaimed());
  standin_open(gate);
  EXPECT_TRUE(is_reclaimed());
}

// Or the uploader would refuse a batch on a full device, instead of waiting for that slot.
TEST_F(Slots, OneStaysSpareWhileAnotherThreadAsksAfterIt) {
  Stream slow = new_stream();
  const auto gate = standin_gate(slow);
  SlotUse("test", acquire(), slow).finish();
  const std::jthread consumer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) is_reclaimed();
  });
  EXPECT_TRUE(stays([&] { return has_spare(); }));
  standin_open(gate);
}

TEST_F(Slots, AUseOnThePerThreadStreamMayEndOnAnotherThread) {
  const auto gate = standin_gate(CU_STREAM_PER_THREAD);
  auto use = std::make_unique<SlotUse>("test", acquire(), CU_STREAM_PER_THREAD);
  std::thread([&] { use.reset(); }).join();
  EXPECT_FALSE(is_reclaimed());
  standin_open(gate);
  EXPECT_TRUE(is_reclaimed());
}

TEST_F(Slots, OneWhoseUseCouldNotBeFencedIsNeverReused) {
  auto slot = acquire();
  const DeviceAddress address = slot->address();
  SlotUse use("test", std::move(slot), nullptr);
  standin_fail("cuEventRecord", CUDA_ERROR_UNKNOWN, 0, 1);
  EXPECT_THROW(use.finish(), DeviceError);
  EXPECT_TRUE(is_reclaimed());
  EXPECT_NE(acquire()->address(), address);
}

}  // namespace
}  // namespace forebay::detail
