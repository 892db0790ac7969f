// The public interface, over the process's own runtime.
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <stdexcept>
#include <thread>

#include "support.hpp"

namespace forebay::detail {
namespace {

using Views = std::optional<std::vector<ArrayView>>;

constexpr std::size_t kEndless = SIZE_MAX;

Bytes batch_number(std::size_t index) { return noise(index, kBigLeafBytes + index % 3 * 1000); }

Batch next_of(Prefetcher& prefetcher, Stream stream = nullptr) {
  auto batch = prefetcher.next({.stream = stream, .timeout = kTimeout});
  if (!batch) throw std::logic_error("the source has ended");
  return std::move(*batch);
}

class Prefetching : public OnStandin {
 protected:
  // Writes every batch into one buffer.
  Prefetcher::Source source(std::size_t count) {
    calls = 0;
    return [this, count, buffer = Bytes()]() mutable -> Views {
      const std::size_t index = calls++;
      if (index >= count) return std::nullopt;
      const Bytes fresh = batch_number(index);
      buffer.assign(fresh.begin(), fresh.end());
      return {{view_of(buffer)}};
    };
  }

  std::atomic<std::size_t> calls = 0;
};

TEST_F(Prefetching, HostBatchesArriveInOrderAndOutliveThePipeline) {
  for (const std::size_t depth : {0, 1, 4}) {
    std::vector<Batch> kept;
    {
      Prefetcher prefetcher(source(10), {.depth = depth});
      while (auto batch = prefetcher.next()) kept.push_back(std::move(*batch));
      EXPECT_FALSE(prefetcher.next().has_value());
      EXPECT_EQ(prefetcher.stats().batches, 10U);
    }
    EXPECT_EQ(calls, 11U);
    for (std::size_t i = 0; i < kept.size(); ++i) EXPECT_TRUE(holds(kept[i][0], batch_number(i)));
  }
}

TEST_F(Prefetching, GpuBatchesHoldTheRightBytes) {
  for (unsigned run = 0; run < 24; ++run) {
    if (run >= 12) standin_schedule_random(run);
    const int device = static_cast<int>(run % 2);
    Stream stream = run / 2 % 2 == 0 ? nullptr : new_stream(device);
    Prefetcher prefetcher(source(8), {.device = Device::cuda(device), .depth = run % 3});
    for (std::size_t i = 0; i < 8; ++i)
      step(stream, next_of(prefetcher, stream), {batch_number(i)});
    EXPECT_FALSE(prefetcher.next().has_value());
  }
}

TEST_F(Prefetching, TheSourceRunsExactlyDepthAhead) {
  for (const std::size_t depth : {0, 3}) {
    Prefetcher prefetcher(source(kEndless), {.depth = depth});
    next_of(prefetcher);
    EXPECT_TRUE(eventually([&] { return calls == depth + 1; }));
    EXPECT_TRUE(stays([&] { return calls == depth + 1; }));
  }
}

TEST_F(Prefetching, AtDepthZeroNextWaitsForTheCopyAndATimeoutLosesNothing) {
  Prefetcher prefetcher(source(2), {.device = Device::cuda(), .depth = 0});
  standin_hold_uploads(1);
  for (int i = 0; i < 2; ++i) {
    EXPECT_THROW(std::ignore = prefetcher.next({.timeout = Seconds(0.02)}), Timeout);
  }
  standin_hold_uploads(0);
  step(nullptr, next_of(prefetcher), {batch_number(0)});
  EXPECT_EQ(calls, 1U);
}

TEST_F(Prefetching, ErrorsArriveInPlaceAndLaterBatchesFollow) {
  for (const std::size_t depth : {0, 4}) {
    const auto flawed = [turn = 0, good = source(2)]() mutable -> Views {
      if (++turn == 2) throw std::range_error("bad");
      if (turn == 3) return {{{nullptr, {}, {-1}}}};
      return good();
    };
    Prefetcher prefetcher(flawed, {.depth = depth});
    EXPECT_TRUE(holds(next_of(prefetcher)[0], batch_number(0)));
    EXPECT_THROW(next_of(prefetcher), std::range_error);
    EXPECT_TRUE(mentions(message_of<InvalidArgument>([&] { next_of(prefetcher); }), "Prefetcher:"));
    EXPECT_TRUE(holds(next_of(prefetcher)[0], batch_number(1)));
  }
}

TEST_F(Prefetching, ABadArgumentIsRefusedBeforeTheSourceRuns) {
  EXPECT_THROW(Prefetcher(nullptr), InvalidArgument);
  EXPECT_THROW(Prefetcher(source(1), {.device = Device::cuda(9)}), DeviceError);
  EXPECT_EQ(calls, 0U);
}

TEST_F(Prefetching, ClosingEndsNextWhileTheSourceIsStuck) {
  std::atomic<bool> released = false;
  Prefetcher prefetcher([&]() -> Views {
    EXPECT_TRUE(eventually([&] { return released.load(); }));
    return std::vector<ArrayView>();
  });
  const std::jthread closer([&] {
    EXPECT_TRUE(eventually([&] { return prefetcher.stats().consumer_wait_s > 0; }));
    prefetcher.close();
  });
  EXPECT_THROW(next_of(prefetcher), Closed);
  released = true;
}

// A process that the source starts inherits the thread's mask, and must still be able to end.
TEST_F(Prefetching, TheSourceRunsWithItsCallersSignals) {
  sigset_t mask;
  Prefetcher prefetcher([&]() -> Views {
    pthread_sigmask(SIG_SETMASK, nullptr, &mask);
    return std::nullopt;
  });
  EXPECT_FALSE(prefetcher.next().has_value());
  for (const int number : {SIGINT, SIGTERM, SIGPIPE}) EXPECT_EQ(sigismember(&mask, number), 0);
}

TEST_F(Prefetching, AForkedChildReadsHostBatchesAndMakesNoDriverCall) {
  auto on_gpu = std::make_unique<Prefetcher>(source(1), PrefetchOptions{Device::cuda(), 0});
  auto gpu_batch = std::make_unique<Batch>(next_of(*on_gpu));
  auto on_host = std::make_unique<Prefetcher>(source(kEndless));
  auto host_batch = std::make_unique<Batch>(next_of(*on_host));
  // A sanitizer's allocator does not survive a fork while another thread is inside it.
  EXPECT_TRUE(eventually([&] { return calls == 3; }) && stays([&] { return calls == 3; }));

  EXPECT_TRUE(in_child([&] {
    bool kept = holds((*host_batch)[0], batch_number(0));
    for (auto* inherited : {&on_gpu, &on_host}) {
      kept = kept && mentions(message_of<Error>([&] { next_of(**inherited); }), "after a fork");
      (*inherited)->close();
      inherited->reset();
    }
    gpu_batch.reset();
    host_batch.reset();
    const auto ask_for_gpu = [&] { const Prefetcher fresh(source(1), {Device::cuda()}); };
    kept = kept && mentions(message_of<DeviceError>(ask_for_gpu), "spawn");
#ifndef __SANITIZE_THREAD__  // which forbids threads in such a child
    Prefetcher fresh(source(1));
    kept = kept && holds(next_of(fresh)[0], batch_number(0));
#endif
    return kept && standin_count("calls") == 0;
  }));
  step(nullptr, *gpu_batch, {batch_number(0)});
  EXPECT_TRUE(holds(next_of(*on_host)[0], batch_number(1)));
}

TEST_F(Prefetching, TheProcessMayExitWithAPipelineRunning) {
  const auto run = [] {
    static const auto* const bytes = new Bytes(batch_number(0));
    static Prefetcher prefetcher([]() -> Views { return {{view_of(*bytes)}}; }, {Device::cuda()});
    static const Batch kept = next_of(prefetcher);
    std::exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace forebay::detail
