// What many cores, workers and leaves may cost: threads, wake-ups, descriptors and memory.
#include <filesystem>

#include "ops/copy.hpp"
#include "worker_pool_support.hpp"

namespace forebay::detail {
namespace {

std::size_t threads_in_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

// Sanitizers start a thread of their own beside the first, and ended ones are listed for a moment.
bool starts_at_most(std::size_t most, const std::function<void()>& work) {
  std::thread([] {}).join();
  const std::size_t before = threads_in_process();
  work();
  return threads_in_process() <= before + most;
}

TEST(ManyCores, CopiesUseNoMoreThreadsThanMemoryCanServe) {
  Runtime runtime({.cpus = 128, .memory = kGiB}, 0);
  EXPECT_TRUE(starts_at_most(15, [&] { runtime.threads().parallel_for(1000, [](auto) {}); }));
}

TEST(ManyCores, ManySmallLeavesWakeOnlyTheThreadsThatTheirBytesAreWorth) {
  const Bytes from = noise(1, 2 * kMiB);
  Bytes to(from.size());
  CopyJob job;
  for (std::size_t at = 0; at < to.size(); at += kKiB) job.add(&to[at], &from[at], kKiB);
  ThreadPool threads(64);
  EXPECT_TRUE(starts_at_most(3, [&] { job.run(threads); }));
  EXPECT_TRUE(to == from);
}

TEST(ManyCores, RaisingALanesLimitWakesOnlyTheProducersThatItLetsOn) {
  constexpr std::size_t kWaiters = 64;
  const auto sleeps_so_far = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  };
  Runtime runtime({.memory = kGiB}, 0);
  const auto lane = Lane::open(runtime, {.operation = "test", .depth = kWaiters});
  lane->set_limit(0);
  std::atomic<std::size_t> started = 0;
  std::atomic<std::size_t> served = 0;
  std::atomic<long> sleeps = 0;
  std::vector<std::jthread> producers(kWaiters);
  for (std::jthread& producer : producers) {
    producer = std::jthread([&] {
      const long before = sleeps_so_far();
      ++started;
      std::ignore = lane->claim(Wait(3 * kTimeout));
      sleeps += sleeps_so_far() - before;
      ++served;
    });
  }
  EXPECT_TRUE(eventually([&] { return started == kWaiters; }));
  for (std::size_t limit = 2; limit <= kWaiters && !HasFailure(); limit += 2) {
    lane->set_limit(limit);
    EXPECT_TRUE(eventually([&] { return served == limit; }));
  }
  EXPECT_LE(sleeps, 8 * kWaiters);  // waking them all would take 16 each, or more
}

using LargeWorkerPools = WithWorkerPool;

TEST_P(LargeWorkerPools, KeepToTheUsualDescriptorLimitAndLeaveNoBlockThatOthersCannotUse) {
  constexpr std::size_t kWorkers = 64;
  const LoweredLimit limit(RLIMIT_NOFILE, 1024);
  const std::size_t before = open_descriptors();
  runtime->blocks().change_demand(0, kGiB);
  hire(kWorkers, 2 * kWorkers);
  serve_all();
  worker_pool->fill();
  ASSERT_TRUE(eventually([&] { return worker_pool->answers() == 2 * kWorkers; }));
  EXPECT_LE(open_descriptors(), before + 2 * kWorkers + 1024 / 8 + 2);  // both ends of each socket
  std::vector<Batch> kept;
  for (std::uint64_t number = 0; number < 3 * kWorkers; ++number) {
    ASSERT_EQ(next(number % 16 == 0 ? &kept : nullptr), number);
    worker_pool->fill();
  }
  EXPECT_GT(shared_mappings(), 2 * 1024 / 8);
  remove_worker();
  kept.clear();
  EXPECT_TRUE(eventually([] { return shared_mappings() <= 1024 / 8; }));
}

INSTANTIATE_TEST_SUITE_P(Places, LargeWorkerPools, testing::Values(false), place_name);

}  // namespace
}  // namespace forebay::detail
