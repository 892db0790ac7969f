#include "ops/narrow.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/layout.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kNumbersInTask = std::size_t{1} << 16U;

// Nonzero if an integer of the range does not fit. It has no branch, so that it vectorises; memory
// bounds it with SSE2 already.
template <class Wide, class Narrow>
std::uint64_t narrow_range(const std::byte* __restrict from, std::byte* __restrict to,
                           std::size_t begin, std::size_t end) {
  constexpr std::uint64_t kBias = std::is_signed_v<Wide> ? std::uint64_t{1} << 31U : 0;
  std::uint64_t high_bits = 0;
  for (std::size_t i = begin; i < end; ++i) {
    Wide wide;
    std::memcpy(&wide, from + i * sizeof(Wide), sizeof(Wide));
    if constexpr (std::is_integral_v<Wide>) high_bits |= static_cast<std::uint64_t>(wide) + kBias;
    if (to == nullptr) continue;
    const auto narrowed = static_cast<Narrow>(wide);
    std::memcpy(to + i * sizeof(Narrow), &narrowed, sizeof(Narrow));
  }
  return high_bits >> 32U;
}

}  // namespace

std::optional<std::size_t> narrow(DType::Kind kind, const std::byte* from, std::byte* to,
                                  std::size_t count, ThreadPool& threads) {
  const auto convert = kind == DType::Kind::kInt    ? narrow_range<std::int64_t, std::int32_t>
                       : kind == DType::Kind::kUInt ? narrow_range<std::uint64_t, std::uint32_t>
                                                    : narrow_range<double, float>;
  std::atomic<bool> fits = true;
  threads.parallel_for(divide_up(count, kNumbersInTask), [&](std::size_t task) {
    const std::size_t begin = task * kNumbersInTask;
    if (convert(from, to, begin, std::min(count, begin + kNumbersInTask)) != 0) fits = false;
  });
  for (std::size_t i = 0; !fits && i < count; ++i) {
    if (convert(from, nullptr, i, i + 1) != 0) return i;
  }
  return std::nullopt;
}

}  // namespace forebay::detail
