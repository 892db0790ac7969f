// Order, back-pressure, errors, timeouts and closing, on the CPU.
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "support.hpp"

namespace forebay::detail {
namespace {

class Lanes : public testing::Test {
 protected:
  void open(std::size_t depth) {
    lane = Lane::open(runtime, {.operation = "test", .depth = depth});
  }

  Ticket claim() { return lane->claim(Wait(kTimeout)); }

  // Commits a batch that holds its own ticket.
  void commit(Ticket ticket) {
    const Input input{{&ticket, dtype_of<Ticket>()}};
    stage(*lane, ticket, {&input, 1});
  }

  Ticket next() { return *static_cast<const Ticket*>(take(*lane)[0].data); }

  // A wait is counted under the lane's lock, which the waiter gives up only by sleeping.
  bool is_waiting(double Stats::* side) {
    return eventually([&] { return lane->stats().*side > 0; });
  }

  const Wait no_wait{Seconds(0)};
  Runtime runtime{{.memory = kGiB}, 0};
  std::shared_ptr<Lane> lane;
};

TEST_F(Lanes, BatchesArriveInTicketOrderHoweverTheyAreCommitted) {
  open(3);
  const Ticket tickets[] = {claim(), claim(), claim()};
  commit(tickets[2]);
  commit(tickets[1]);
  EXPECT_FALSE(lane->has_front());
  commit(tickets[0]);
  for (const Ticket ticket : tickets) EXPECT_EQ(next(), ticket);
  EXPECT_EQ(lane->stats().batches, 3U);
  EXPECT_EQ(lane->stats().bytes, 3 * sizeof(Ticket));
}

// A staged batch may hold the last reference to a table, whose unpinning waits for the device.
TEST_F(Lanes, ClosingEndsWhatABatchHoldsWithNoLockHeld) {
  open(1);
  std::jthread other;
  std::atomic<bool> entered = false;
  auto staged = std::make_shared<StagedBatch>();
  staged->conversions.emplace_back().op =
      std::shared_ptr<const DeviceOp>(nullptr, [&](const void*) {
        other = std::jthread([&] { entered = lane->has_front(); });
        EXPECT_TRUE(eventually([&] { return entered.load(); }));
      });
  lane->commit(claim(), std::move(staged));
  lane->close();
  other.join();
}

TEST_F(Lanes, AnErrorArrivesOnceAtItsPlace) {
  open(3);
  const Ticket tickets[] = {claim(), claim(), claim()};
  lane->fail(tickets[1], std::make_exception_ptr(std::range_error("bad")));
  commit(tickets[2]);
  commit(tickets[0]);
  EXPECT_EQ(next(), tickets[0]);
  EXPECT_THROW(next(), std::range_error);
  EXPECT_EQ(next(), tickets[2]);
}

TEST_F(Lanes, TheEarliestEndCountsAndLasts) {
  open(4);
  const Ticket tickets[] = {claim(), claim(), claim(), claim()};
  lane->finish(tickets[1]);
  lane->finish(tickets[3]);
  commit(tickets[2]);
  commit(tickets[0]);
  EXPECT_EQ(next(), tickets[0]);
  for (int i = 0; i < 2; ++i) EXPECT_FALSE(lane->front(no_wait).has_value());
  const MemoryStats stats = runtime.memory_stats();
  EXPECT_EQ(stats.idle_host_bytes, stats.host_bytes);
}

TEST_F(Lanes, TheFrontStaysUntilItIsPoppedAndIsPoppedOnce) {
  open(2);
  commit(claim());
  commit(claim());
  EXPECT_EQ(front_of(*lane).ticket, 0U);
  EXPECT_EQ(front_of(*lane).ticket, 0U);
  for (const Ticket ticket : {1, 0, 0}) lane->pop(ticket);
  EXPECT_EQ(next(), 1U);
}

TEST_F(Lanes, ATimeoutOnEitherSideLosesNothing) {
  open(1);
  const Ticket ticket = claim();
  for (const double seconds : {-1.0, 0.0, 0.002}) {
    EXPECT_THROW(std::ignore = lane->claim(Wait(Seconds(seconds))), Timeout);
    EXPECT_THROW(std::ignore = lane->front(Wait(Seconds(seconds))), Timeout);
  }
  commit(ticket);
  EXPECT_EQ(next(), ticket);
  EXPECT_EQ(lane->claim(no_wait), ticket + 1);
}

TEST_F(Lanes, AtDepthZeroABatchIsMadeOnlyWhileTheConsumerWaits) {
  open(0);
  EXPECT_THROW(std::ignore = lane->front(no_wait), Timeout);
  EXPECT_FALSE(lane->can_claim());
  std::atomic<int> claimed = 0;
  const std::jthread producer([&] {
    for (int i = 0; i < 3; ++i) {
      const Ticket ticket = lane->claim();
      ++claimed;
      commit(ticket);
    }
  });
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(stays([&] { return claimed == i; }));
    EXPECT_EQ(next(), static_cast<Ticket>(i));
  }
}

TEST_F(Lanes, AGreaterDepthWakesAWaitingProducer) {
  open(0);
  const std::jthread producer([&] { commit(lane->claim()); });
  EXPECT_TRUE(is_waiting(&Stats::producer_wait_s));
  lane->set_depth(1);
}

TEST_F(Lanes, AnAbsurdDepthIsRefused) { EXPECT_THROW(open(Lane::kMaxDepth + 1), InvalidArgument); }

TEST_F(Lanes, ClosingWakesEveryWaiterAndDropsWhatIsUndelivered) {
  open(2);
  const Ticket late = claim();
  commit(claim());
  const auto produce = [&] { EXPECT_THROW(std::ignore = lane->claim(), Closed); };
  const auto consume = [&] { EXPECT_THROW(std::ignore = lane->front(), Closed); };
  {
    const std::jthread waiters[] = {std::jthread(produce), std::jthread(produce),
                                    std::jthread(consume), std::jthread(consume)};
    EXPECT_TRUE(is_waiting(&Stats::producer_wait_s) && is_waiting(&Stats::consumer_wait_s));
    lane->close();
  }
  commit(late);
  consume();
  const MemoryStats stats = runtime.memory_stats();
  EXPECT_EQ(stats.idle_host_bytes, stats.host_bytes);
}

TEST_F(Lanes, TheEndWakesAProducerThatWaitsForRoom) {
  open(1);
  const Ticket last = claim();
  std::atomic<bool> woke = false;
  const std::jthread producer([&] {
    EXPECT_THROW(std::ignore = lane->claim(), Closed);
    woke = true;
  });
  EXPECT_TRUE(is_waiting(&Stats::producer_wait_s));
  lane->finish(last);
  EXPECT_FALSE(lane->front(Wait(kTimeout)));
  EXPECT_TRUE(eventually([&] { return woke.load(); }));
  lane->close();
}

TEST_F(Lanes, ManyProducersLoseAndReorderNothing) {
  constexpr Ticket kBatches = 1500;
  const auto produce = [&] {
    EXPECT_THROW(
        for (;;) {
          const Ticket ticket = lane->claim();
          if (ticket % 5 == 0) std::this_thread::yield();
          if (ticket >= kBatches) {
            lane->finish(ticket);
          } else if (ticket % 7 == 0) {
            lane->fail(ticket, std::make_exception_ptr(ticket));
          } else {
            commit(ticket);
          }
        },
        Closed);
  };
  for (const std::size_t depth : {0, 1, 5}) {
    open(depth);
    std::vector<std::jthread> producers(8);
    for (auto& producer : producers) producer = std::jthread(produce);
    Ticket in_place = 0;
    for (Ticket ticket = 0; ticket < kBatches; ++ticket) {
      try {
        if (next() == ticket) ++in_place;
      } catch (const Ticket& failed) {
        if (failed == ticket) ++in_place;
      }
    }
    EXPECT_EQ(in_place, kBatches);
    EXPECT_FALSE(lane->front().has_value());
    lane->close();
  }
}

}  // namespace
}  // namespace forebay::detail
