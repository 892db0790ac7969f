// Workers' batches on their way through a worker pool: order, broadcasts and the reuse of blocks.
#include <set>

#include "worker_pool_support.hpp"

namespace forebay::detail {
namespace {

using WorkerPools = WithWorkerPool;

TEST_P(WorkerPools, BatchesArriveWholeAndInOrder) {
  standin_schedule_random(1);
  hire(3, 6);
  serve_all();
  for (std::uint64_t number = 0; number < 60; ++number) {
    worker_pool->fill(1 + number % 3);
    ASSERT_EQ(next(), number);
  }
  EXPECT_EQ(worker_pool->lost(), std::nullopt);
}

TEST_P(WorkerPools, AKeptBatchIsNeverWrittenAgain) {
  hire(2, 4);
  serve_all();
  std::vector<Batch> kept;
  for (std::uint64_t number = 0; number < 40; ++number) {
    worker_pool->fill();
    ASSERT_EQ(next(number % 4 == 0 ? &kept : nullptr), number);
  }
  for (std::size_t i = 0; i < kept.size(); ++i) check(kept[i], 4 * i);
}

TEST_P(WorkerPools, SteadyStateMakesAndPinsNoBlock) {
  hire(1, 1);
  lane->expect(16 * kMiB);
  serve_all();
  const auto run = [&](std::size_t first, std::size_t last) {
    for (std::size_t i = first; i < last; ++i) {
      worker_pool->submit(i, 0, "21");
      ASSERT_EQ(next(), 21U);
      ASSERT_TRUE(eventually([&] {
        const MemoryStats stats = runtime->memory_stats();
        return stats.idle_host_bytes == stats.host_bytes;
      }));
    }
  };
  run(0, 4);
  const auto made = runtime->memory_stats().host_allocations;
  const auto pinned = standin_count("cuMemHostRegister");
  run(4, 24);
  EXPECT_EQ(runtime->memory_stats().host_allocations, made);
  EXPECT_EQ(standin_count("cuMemHostRegister"), pinned);
  EXPECT_EQ(lane->stats().pageable_bytes, 0U);
}

TEST_P(WorkerPools, BatchesArriveWhenNothingCanBePinned) {
  standin_fail("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY, 0, -1);
  hire(2, 4);
  serve_all();
  for (std::uint64_t number = 0; number < 12; ++number) {
    worker_pool->fill();
    ASSERT_EQ(next(), number);
  }
  EXPECT_EQ(lane->stats().pageable_bytes > 0, GetParam());
}

TEST_P(WorkerPools, ASlowWorkerHoldsUpLaterBatchesOnlyIfOrderIsAsked) {
  hire(2, 2);
  for (const bool in_order : {true, false}) {
    attach(2, in_order);
    worker_pool->submit(0, 0, "");
    worker_pool->submit(1, 1, "");
    std::ignore = task_for(0);
    std::ignore = task_for(1);
    answer(*clients[1], 11);
    EXPECT_TRUE(in_order ? stays([&] { return !lane->has_front(); })
                         : eventually([&] { return lane->has_front(); }));
    answer(*clients[0], 10);
    EXPECT_EQ(front_of(*lane).staged->origin, in_order ? 0U : 1U);
    EXPECT_EQ(next(), in_order ? 10U : 11U);
    EXPECT_EQ(next(), in_order ? 11U : 10U);
  }
}

TEST_P(WorkerPools, OutOfOrderEachBatchStillComesOnce) {
  hire(3, 6, false);
  serve_all();
  std::set<std::uint64_t> seen;
  for (std::size_t i = 0; i < 36; ++i) {
    if (i >= 6) seen.insert(next());
    if (i < 30) worker_pool->submit(i, i % 3, std::to_string(i));
  }
  EXPECT_EQ(seen.size(), 30U);
  EXPECT_EQ(*seen.rbegin(), 29U);
}

TEST_P(WorkerPools, ATaskThatIsSubmittedAgainIsDoneOnce) {
  hire(1, 3);
  serve_all();
  for (const std::size_t number : {0, 0, 1}) worker_pool->submit(number, 0, std::to_string(number));
  EXPECT_EQ(next(), 0U);
  EXPECT_EQ(next(), 1U);
}

TEST_P(WorkerPools, TasksGoToTheLeastBusyAndOnlyAsFarAsTheLimit) {
  hire(2, 8);
  lane->set_limit(2);
  worker_pool->fill(3);
  EXPECT_EQ(lane->room(), 2U);
  worker_pool->fill();
  EXPECT_EQ(lane->try_claim(), std::nullopt);
  for (Ticket ticket = 1; ticket < 5; ++ticket) {
    EXPECT_EQ(task_for(1).ticket, ticket);
    answer(*clients[1], ticket);
    ASSERT_TRUE(eventually([&] { return worker_pool->answers() == ticket; }));
    lane->set_limit(ticket + 2);
    worker_pool->fill();
  }
}

TEST_P(WorkerPools, ABroadcastCallsOffOnlyTheTasksThatHaveNotBegun) {
  hire(1, 3);
  worker_pool->broadcast("first");
  worker_pool->fill();
  EXPECT_EQ(task_for(0).broadcast, "first");
  const auto old = lane;
  attach(2);
  worker_pool->broadcast("second");
  worker_pool->fill();
  answer(*clients[0], 7);
  for (Ticket ticket = 0; ticket < 2; ++ticket) {
    const WorkerClient::Task task = task_for(0);
    EXPECT_EQ(task.ticket, ticket);
    EXPECT_EQ(task.broadcast.value_or(""), ticket == 0 ? "second" : "");
    answer(*clients[0], 100 + ticket);
    EXPECT_EQ(next(), 100 + ticket);
  }
  lane = old;
  for (const std::uint64_t number : {std::uint64_t{7}, kLost, kLost}) EXPECT_EQ(next(), number);
}

TEST_P(WorkerPools, NoBatchOfAnEarlierBroadcastReachesALaterLane) {
  hire(3, 5);
  serve_all();
  for (std::uint64_t epoch = 0; epoch < 16; ++epoch) {
    lane->close();
    attach(5);
    worker_pool->broadcast(std::to_string(1000 * epoch));
    worker_pool->fill();
    for (std::uint64_t i = 0; i < epoch % 4; ++i) {
      ASSERT_EQ(next(), 1000 * epoch + i);
      worker_pool->fill();
    }
  }
}

TEST_P(WorkerPools, ATaskAndASpecLargerThanTheSocketGetThrough) {
  hire(1, 1);
  const std::string text(4 * kMiB, 'x');
  worker_pool->submit(0, 0, text);
  clients[0]->put({}, task_for(0).text);
  EXPECT_TRUE(front_of(*lane).staged->spec == text);
}

INSTANTIATE_TEST_SUITE_P(Places, WorkerPools, testing::Bool(), place_name);

}  // namespace
}  // namespace forebay::detail
