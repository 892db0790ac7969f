// Many producers and consumers doing everything at once. This drives the RowQueue behind Queue,
// since only there can a claim be given back at will.
#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <random>
#include <set>
#include <thread>

#include "queue_support.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kProducers = 8;
constexpr std::size_t kConsumers = 4;
constexpr std::size_t kRowsEach = 60;
constexpr std::uint64_t kIdsEach = 1000;  // an id is producer * kIdsEach + its place among those
constexpr unsigned kSeeds = 12;           // each capacity with each size of sample

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}
  std::size_t below(std::size_t bound) { return random_() % bound; }
  Wait wait() { return below(2) == 0 ? Wait() : Wait(Seconds(1e-4) * below(4)); }

 private:
  std::mt19937_64 random_;
};

struct Consumer {
  Stream stream = nullptr;
  std::vector<Numbers> batches;
  Numbers given_back;
  std::vector<std::pair<std::uint64_t, std::uint32_t>> steps;  // and what each must read
};

enum class Place { kHost, kDevice, kResident };
constexpr std::array kPlaceNames{"OnTheHost", "OnAGpu", "Resident"};

class QueueStress : public WithRuntime, public testing::WithParamInterface<Place> {
 protected:
  void run(unsigned seed) {
    Dice dice(seed);
    standin_schedule_random(seed);
    width_ = std::array<std::size_t, 3>{24, 4100, 33 * kKiB}[seed % 3];
    const auto capacity = std::array<std::int64_t, 4>{1, 5, 16, Queue::kUnbounded}[seed % 4];
    queue_ = RowQueue::open(*runtime, capacity,
                            {.device = GetParam() == Place::kHost ? Device::cpu() : Device::cuda(0),
                             .batch_size = 4 * dice.below(3),
                             .example = Samples::fields(width_),
                             .resident = GetParam() == Place::kResident});
    delivered_ = 0;
    std::array<std::size_t, kProducers> stored{};
    std::array<Consumer, kConsumers> consumers;
    {
      std::deque<Background> threads;
      for (std::size_t i = 0; i < kProducers; ++i) {
        threads.emplace_back([&, i, own = dice.below(SIZE_MAX)] { produce(i, own, stored[i]); });
      }
      for (Consumer& consumer : consumers) {
        consumer.stream = new_stream();
        threads.emplace_back([&, own = dice.below(SIZE_MAX)] { consume(consumer, own); });
      }
      // Gets that never give up may be waiting for more than the last few rows.
      const std::size_t moment = dice.below(kProducers * kRowsEach - 20);
      EXPECT_TRUE(eventually([&] { return delivered_ >= moment; }));
      queue_->close({.cancel = dice.below(2) == 0});
      if (dice.below(4) == 0) queue_->close({.cancel = true});
      for (Background& thread : threads) thread.join();
    }
    EXPECT_EQ(queue_->size(), 0U);
    queue_.reset();
    check(stored, consumers);
  }

 private:
  void produce(std::size_t producer, std::uint64_t seed, std::size_t& stored) {
    for (Dice dice(seed); stored < kRowsEach;) {
      const std::size_t choice = dice.below(5);
      const std::size_t most = choice == 0 ? 1 : choice == 1 ? 20 : 6;
      const std::size_t count = std::min(1 + dice.below(most), kRowsEach - stored);
      const Samples samples(ids_from(producer * kIdsEach + stored, count), width_);
      try {
        if (choice < 3) {
          std::size_t done = 0;
          queue_->put("put", choice == 0 ? samples.one() : samples.all(), choice != 0, dice.wait(),
                      done);
        } else {
          const auto filling = queue_->reserve(count, dice.wait());
          samples.write_to(filling->arrays());
          std::this_thread::yield();
          if (dice.below(3) == 0) continue;
          filling->commit();
        }
        stored += count;
      } catch (const Timeout& error) {
        stored += error.stored;
      } catch (const Closed& error) {
        stored += error.stored;
        return;
      }
    }
  }

  void consume(Consumer& self, std::uint64_t seed) {
    for (Dice dice(seed);;) {
      const std::size_t count = 1 + dice.below(dice.below(2) == 0 ? 4 : 20);
      const std::size_t choice = dice.below(4);
      // As get, get_many, get_many with at_least, and batches ask.
      const Want want = std::array<Want, 4>{
          {{1}, {count}, {count, dice.below(count + 1)}, {count, count, true}}}[choice];
      try {
        Claim claim = queue_->claim("get", want, dice.wait());
        if (dice.below(8) == 0) {
          Numbers ids(claim.rows());
          claim.hand_over(std::array<void*, 2>{ids.data(), nullptr}, self.stream);
          self.given_back.insert(self.given_back.end(), ids.begin(), ids.end());
          std::this_thread::yield();
        } else {
          use(self, claim.deliver(self.stream, choice != 0));
        }
      } catch (const Timeout&) {
        continue;
      } catch (const Closed&) {
        if (want.takes_rest) return;
      }
    }
  }

  void use(Consumer& self, const Batch& batch) {
    const Samples expected(ids_in(batch), width_);
    if (expected.ids.empty()) return;
    if (GetParam() == Place::kHost) {
      EXPECT_TRUE(holds(batch[1], expected.payloads));
    } else {
      const auto address = reinterpret_cast<std::uintptr_t>(batch[1].data);
      self.steps.emplace_back(standin_step(self.stream, address, batch[1].bytes),
                              checksum(expected.payloads));
    }
    self.batches.push_back(expected.ids);
    delivered_ += expected.ids.size();
  }

  static void check(const std::array<std::size_t, kProducers>& stored,
                    const std::array<Consumer, kConsumers>& consumers) {
    std::set<std::uint64_t> given_back;
    for (const Consumer& consumer : consumers) {
      given_back.insert(consumer.given_back.begin(), consumer.given_back.end());
    }
    Numbers delivered;
    for (const Consumer& consumer : consumers) {
      for (const auto& [ticket, crc] : consumer.steps) ASSERT_EQ(standin_step_result(ticket), crc);
      std::array<std::uint64_t, kProducers> next{};
      for (const Numbers& batch : consumer.batches) {
        std::array<std::uint64_t, kProducers> next_in_batch{};
        for (const std::uint64_t id : batch) {
          delivered.push_back(id);
          ASSERT_GE(id, std::exchange(next_in_batch.at(id / kIdsEach), id + 1));
          // While a claim was out, other consumers may have taken later rows.
          if (given_back.contains(id)) continue;
          ASSERT_GE(id, std::exchange(next.at(id / kIdsEach), id + 1));
        }
      }
    }
    Numbers expected;
    for (std::size_t i = 0; i < kProducers; ++i) {
      const Numbers ids = ids_from(i * kIdsEach, stored[i]);
      expected.insert(expected.end(), ids.begin(), ids.end());
    }
    std::ranges::sort(delivered);
    EXPECT_EQ(delivered, expected);
  }

  std::shared_ptr<RowQueue> queue_;
  std::size_t width_ = 0;
  std::atomic<std::size_t> delivered_ = 0;
};

TEST_P(QueueStress, EveryStoredRowArrivesOnceIntactAndInItsProducersOrder) {
  for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    run(seed);
  }
  EXPECT_TRUE(eventually([&] {
    const MemoryStats stats = runtime->memory_stats();
    return stats.idle_host_bytes == stats.host_bytes;
  }));
}

INSTANTIATE_TEST_SUITE_P(Everywhere, QueueStress,
                         testing::Values(Place::kHost, Place::kDevice, Place::kResident),
                         [](const auto& test) { return kPlaceNames.at(test.index); });

}  // namespace
}  // namespace forebay::detail
