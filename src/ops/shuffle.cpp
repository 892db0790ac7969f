#include "ops/shuffle.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace forebay::detail {
namespace {

constexpr std::uint64_t kLongestTable = 4096;
constexpr std::size_t kGroup = 256;

// The finaliser of SplitMix64.
constexpr std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

// Its high bits are the well-mixed ones.
[[gnu::always_inline]] inline std::uint32_t scramble(std::uint32_t half, std::uint32_t key) {
  std::uint32_t x = (half ^ key) * 0x9e3779b1U;
  x = (x ^ (x >> 15U)) * 0x85ebca6bU;
  return (x ^ (x >> 13U)) * 0xc2b2ae35U;
}

// Round by round over the whole group, so that each loop is vectorised.
[[gnu::always_inline]] inline void encrypt_group(const Shuffle::Network& network,
                                                 std::uint64_t* values, std::size_t count) {
  const unsigned low_bits = network.low_bits;
  const unsigned high_bits = network.high_bits;
  const std::uint32_t low_mask = UINT32_MAX >> (32 - low_bits);
  const std::uint32_t high_mask = UINT32_MAX >> (32 - high_bits);
  std::array<std::uint32_t, kGroup> low;
  std::array<std::uint32_t, kGroup> high;
  for (std::size_t i = 0; i < count; ++i) {
    low[i] = static_cast<std::uint32_t>(values[i]) & low_mask;
    high[i] = static_cast<std::uint32_t>(values[i] >> low_bits);
  }
  for (std::size_t round = 0; round < Shuffle::kRounds; round += 2) {
    const std::uint32_t first = network.keys[round];
    const std::uint32_t second = network.keys[round + 1];
    for (std::size_t i = 0; i < count; ++i) {
      high[i] = (high[i] + (scramble(low[i], first) >> (32 - high_bits))) & high_mask;
    }
    for (std::size_t i = 0; i < count; ++i) {
      low[i] = (low[i] + (scramble(high[i], second) >> (32 - low_bits))) & low_mask;
    }
  }
  for (std::size_t i = 0; i < count; ++i) values[i] = std::uint64_t{high[i]} << low_bits | low[i];
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void encrypt_avx2(const Shuffle::Network& network, std::uint64_t* values,
                                          std::size_t count) {
  encrypt_group(network, values, count);
}
#endif

void encrypt(const Shuffle::Network& network, std::uint64_t* values, std::size_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return encrypt_avx2(network, values, count);
#endif
  encrypt_group(network, values, count);
}

}  // namespace

std::uint64_t keyed_hash(std::uint64_t seed, std::uint64_t epoch, std::uint64_t index) {
  constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15U;
  return mix(mix(mix(seed + kGolden) + epoch * kGolden) + (index + 1) * kGolden);
}

Shuffle::Shuffle(std::uint64_t seed, std::uint64_t epoch, std::uint64_t length) : length_(length) {
  const std::uint64_t key = keyed_hash(seed, epoch, length);
  if (length <= kLongestTable) {  // Fisher and Yates; the remainder's bias is below 2^-52
    table_.resize(length);
    std::iota(table_.begin(), table_.end(), 0);
    for (std::uint64_t left = length; left > 1; --left) {
      std::swap(table_[left - 1], table_[keyed_hash(key, 0, left) % left]);
    }
    return;
  }
  const auto bits = static_cast<unsigned>(std::bit_width(length - 1));
  network_.low_bits = bits / 2;
  network_.high_bits = bits - bits / 2;
  for (std::size_t round = 0; round < kRounds; ++round) {
    network_.keys[round] = static_cast<std::uint32_t>(keyed_hash(key, 1, round));
  }
}

// The network permutes the next power of two. A value that lands past the length goes through it
// again, and must come back below, if only to where it began.
void Shuffle::apply(std::span<std::int64_t> positions) const {
  if (length_ <= kLongestTable) {
    for (std::int64_t& position : positions) position = table_[static_cast<std::size_t>(position)];
    return;
  }
  std::array<std::uint64_t, kGroup> values;
  std::array<std::size_t, kGroup> homes;
  std::size_t count = 0;
  for (std::size_t next = 0; count > 0 || next < positions.size();) {
    for (; count < kGroup && next < positions.size(); ++count, ++next) {
      values[count] = static_cast<std::uint64_t>(positions[next]);
      homes[count] = next;
    }
    encrypt(network_, values.data(), count);
    std::size_t outside = 0;
    for (std::size_t i = 0; i < count; ++i) {  // without a branch, which would be a coin toss
      const std::uint64_t value = values[i];
      positions[homes[i]] = static_cast<std::int64_t>(value);
      values[outside] = value;
      homes[outside] = homes[i];
      outside += value >= length_ ? 1 : 0;
    }
    count = outside;
  }
}

}  // namespace forebay::detail
