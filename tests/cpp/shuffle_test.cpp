// The keyed order: a permutation, and as even as a true shuffle.
#include "ops/shuffle.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "support.hpp"

namespace forebay::detail {
namespace {

using Order = std::vector<std::int64_t>;

Order part_of(const Shuffle& shuffle, std::int64_t first, std::size_t count) {
  Order order(count);
  std::iota(order.begin(), order.end(), first);
  shuffle.apply(order);
  return order;
}

Order whole(std::uint64_t seed, std::uint64_t epoch, std::size_t length) {
  return part_of(Shuffle(seed, epoch, length), 0, length);
}

// Counts for a chi-square test.
class Tally {
 public:
  explicit Tally(std::size_t cells) : counts_(cells) {}

  void add(std::size_t cell) { ++counts_.at(cell); }

  // Whether they are neither less nor more even than chance, within five standard deviations.
  [[nodiscard]] testing::AssertionResult is_even() const {
    const auto cells = static_cast<double>(counts_.size());
    const double expected = std::accumulate(counts_.begin(), counts_.end(), 0.0) / cells;
    double sum = 0;
    for (const double count : counts_) sum += (count - expected) * (count - expected) / expected;
    const double variance = 2 / (9 * (cells - 1));  // after Wilson and Hilferty
    const double score = (std::cbrt(sum / (cells - 1)) - 1 + variance) / std::sqrt(variance);
    if (std::abs(score) < 5) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "chi-square is off by " << score << " deviations";
  }

 private:
  std::vector<double> counts_;
};

// Which of `parts` nearly equal ranges below `length` a value is in.
std::size_t range_of(std::int64_t value, std::int64_t length, std::size_t parts) {
  const double share = static_cast<double>(value) / static_cast<double>(length);
  return std::min(parts - 1, static_cast<std::size_t>(share * static_cast<double>(parts)));
}

constexpr std::int64_t kLongLengths[] = {4097,      8192,           8193,
                                         1'000'003, 10'000'000'000, 0x4000'0000'0000'0000L};

TEST(Shuffles, EverySampleComesOnceAtAnyLength) {
  std::vector<std::size_t> lengths(70);
  std::iota(lengths.begin(), lengths.end(), 0);
  for (std::size_t power = 128; power <= 1U << 17U; power *= 2) {
    lengths.insert(lengths.end(), {power - 1, power, power + 1});
  }
  for (const std::size_t length : lengths) {
    std::vector<char> seen(length);
    for (const auto value : whole(length, 3, length)) seen.at(static_cast<std::size_t>(value)) = 1;
    EXPECT_EQ(std::ranges::count(seen, 0), 0) << length;
  }
}

TEST(Shuffles, HugeOrdersStayInRangeAndRepeatNothing) {
  constexpr std::int64_t kCount = 5000;
  constexpr std::int64_t kLongest = 0x4000'0000'0000'0000L;
  for (const std::int64_t length : {10'000'000'000, kLongest / 2 + 1, kLongest - 1, kLongest}) {
    const Shuffle shuffle(1, 2, length);
    std::set<std::int64_t> seen;
    for (const std::int64_t first : {0L, 0x1'0000'0000L - kCount / 2, length - kCount}) {
      for (const auto value : part_of(shuffle, first, kCount)) seen.insert(value);
    }
    EXPECT_EQ(std::ssize(seen), 3 * kCount);
    EXPECT_GE(*seen.begin(), 0);
    EXPECT_LT(*seen.rbegin(), length);
  }
}

TEST(Shuffles, APositionsValueDoesNotDependOnThoseAskedWithIt) {
  for (const std::size_t length : {4096, 4097}) {
    const Shuffle shuffle(5, 6, length);
    const Order order = part_of(shuffle, 0, length);
    for (std::int64_t at = 0; at < std::ssize(order); ++at) {
      ASSERT_EQ(part_of(shuffle, at, 1)[0], order[static_cast<std::size_t>(at)]);
    }
  }
}

TEST(Shuffles, NoTwoSeedsAndEpochsShareAnOrder) {
  for (const std::size_t length : {100, 5000}) {
    std::set<Order> orders;
    for (std::uint64_t i = 0; i < 400; ++i) {
      orders.insert(part_of(Shuffle(i / 20, i % 20, length), 0, 16));
    }
    EXPECT_EQ(orders.size(), 400U);
  }
}

TEST(Shuffles, AllOrdersOfAFewSamplesAreEquallyLikely) {
  for (std::size_t length = 2, orders = 2; length <= 6; orders *= ++length) {
    Tally by_seed(orders);
    Tally by_epoch(orders);
    const auto number_of = [&](const Order& order) {
      std::size_t number = 0;
      for (auto at = order.begin(); at != order.end(); ++at) {
        number = number * static_cast<std::size_t>(order.end() - at) +
                 std::count_if(at, order.end(), [&](auto later) { return later < *at; });
      }
      return number;
    };
    for (std::uint64_t i = 0; i < 10'000; ++i) {
      by_seed.add(number_of(whole(i, 0, length)));
      by_epoch.add(number_of(whole(0, i, length)));
    }
    EXPECT_TRUE(by_seed.is_even()) << length;
    EXPECT_TRUE(by_epoch.is_even()) << length;
  }
}

TEST(Shuffles, EachPositionOfAShortOrderTakesEachValueEquallyOften) {
  constexpr std::size_t kLength = 50;
  std::vector<Tally> tallies(kLength, Tally(kLength));
  for (std::uint64_t epoch = 0; epoch < 5000; ++epoch) {
    const Order order = whole(7, epoch, kLength);
    for (std::size_t at = 0; at < kLength; ++at) tallies[at].add(order[at]);
  }
  for (const Tally& tally : tallies) EXPECT_TRUE(tally.is_even());
}

// A weak network shows first in pairs of positions that differ in one half only.
TEST(Shuffles, JustPastTheTableValuesAndDistancesAreEven) {
  for (const std::int64_t length : {4097, 8192}) {
    std::vector<Tally> tallies(4, Tally(length - 1));
    tallies[0] = Tally(length);
    for (std::uint64_t i = 0; i < 60'000; ++i) {
      Order values{0, 1, 64, 4096};
      Shuffle(i / 256, i % 256, length).apply(values);
      tallies[0].add(values[0]);
      for (std::size_t k = 1; k < 4; ++k) {
        tallies[k].add((values[k] - values[0] + length) % length - 1);
      }
    }
    for (const Tally& tally : tallies) EXPECT_TRUE(tally.is_even()) << length;
  }
}

TEST(Shuffles, OneEpochOrSeedSaysNothingOfTheNext) {
  for (const std::int64_t length : kLongLengths) {
    Tally by_seed(256);
    Tally by_epoch(256);
    const auto last = [&](std::uint64_t seed, std::uint64_t epoch) {
      return range_of(part_of(Shuffle(seed, epoch, length), length - 1, 1)[0], length, 16);
    };
    for (std::uint64_t i = 0; i < 10'000; i += 2) {
      by_seed.add(last(i, 0) * 16 + last(i + 1, 0));
      by_epoch.add(last(0, i) * 16 + last(0, i + 1));
    }
    EXPECT_TRUE(by_seed.is_even()) << length;
    EXPECT_TRUE(by_epoch.is_even()) << length;
  }
}

TEST(Shuffles, NeitherItsPositionNorItsNeighbourForetellsAValue) {
  for (const std::int64_t length : kLongLengths) {
    Tally high_bits(256);
    Tally low_bits(256);
    Tally places(256);
    for (std::uint64_t epoch = 0; epoch < 1024; ++epoch) {
      const auto place = static_cast<std::int64_t>(epoch % 16);
      const Order order = part_of(Shuffle(9, epoch, length), length / 16 * place, 64);
      for (std::size_t at = 0; at < order.size(); at += 2) {
        high_bits.add(range_of(order[at], length, 16) * 16 + range_of(order[at + 1], length, 16));
        low_bits.add(order[at] % 16 * 16 + order[at + 1] % 16);
        places.add(place * 16 + range_of(order[at], length, 16));
      }
    }
    for (const Tally* tally : {&high_bits, &low_bits, &places}) {
      EXPECT_TRUE(tally->is_even()) << length;
    }
  }
}

}  // namespace
}  // namespace forebay::detail
