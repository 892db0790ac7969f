#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace forebay::detail {

// A random-looking function of its arguments, the same on every machine and in every release.
std::uint64_t keyed_hash(std::uint64_t seed, std::uint64_t epoch, std::uint64_t index);

// A permutation of 0 to length - 1 that depends on the seed, the epoch and the length alone. It
// takes 32 KiB at most, whatever the length.
//
// Saved loader states point into this order, so it must never change.
class Shuffle {
 public:
  Shuffle(std::uint64_t seed, std::uint64_t epoch, std::uint64_t length);

  // Replaces each position, which must be below the length, by what stands there.
  void apply(std::span<std::int64_t> positions) const;

  static constexpr std::size_t kRounds = 8;

  // A Feistel network over the numbers of low_bits + high_bits bits.
  struct Network {
    std::array<std::uint32_t, kRounds> keys;
    unsigned low_bits;
    unsigned high_bits;
  };

 private:
  std::uint64_t length_;
  std::vector<std::int64_t> table_;  // short orders, for which a network would be uneven
  Network network_{};
};

}  // namespace forebay::detail
