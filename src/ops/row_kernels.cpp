// Random rows are cache misses that the processor cannot foresee. Asking for one line some way
// ahead for each line copied keeps as many in flight as it can hold, and no more.
#include "ops/row_kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace forebay::detail {
namespace {

constexpr std::size_t kRowLine = 64;
constexpr std::size_t kRowBytesAhead = 3072;
constexpr std::size_t kNarrowRowsAhead = 32;

struct PickedRows {
  const std::byte* from;
  std::ptrdiff_t step;
  std::span<const std::int64_t> ids;

  [[nodiscard]] std::size_t size() const { return ids.size(); }
  const std::byte* operator[](std::size_t i) const { return from + ids[i] * step; }
  [[nodiscard]] const std::byte* at_most(std::size_t i) const {
    return (*this)[std::min(i, size() - 1)];
  }
};

// Into the second-level cache, which can have more misses outstanding than the first.
[[gnu::always_inline]] inline void fetch_line(const std::byte* data) {
  __builtin_prefetch(data, 0, 2);
}

// Like the loops below, this is inlined into a caller with a wider target, and compiled for each.
template <std::size_t kBytes>
[[gnu::always_inline]] inline void move_vector(std::byte* to, const std::byte* from) {
  using Vector [[gnu::vector_size(kBytes)]] = unsigned char;
  Vector value;
  std::memcpy(&value, from, kBytes);
  std::memcpy(to, &value, kBytes);
}

// Rows of kMove to 2 * kMove bytes, as two moves that may overlap, or as one if kExact.
template <std::size_t kMove, bool kExact>
[[gnu::always_inline]] inline void gather_narrow(std::byte* to, PickedRows rows,
                                                 std::size_t any_width) {
  const std::size_t width = kExact ? kMove : any_width;
  const auto move_row = [&](std::size_t i) __attribute__((always_inline)) {
    const std::byte* row = rows[i];
    move_vector<kMove>(to + i * width, row);
    if (!kExact) move_vector<kMove>(to + (i + 1) * width - kMove, row + width - kMove);
  };
  // A second request for a line is not free, above all while its page is still being looked up.
  const std::size_t starts =
      reinterpret_cast<std::uintptr_t>(rows.from) | static_cast<std::size_t>(rows.step) | kRowLine;
  const bool may_straddle = width > (starts & -starts);
  const auto ask_for = [&](std::size_t i) __attribute__((always_inline)) {
    fetch_line(rows[i]);
    if (may_straddle) fetch_line(rows[i] + width - 1);
  };
  const std::size_t ahead = std::min(kNarrowRowsAhead, rows.size());
  for (std::size_t i = 0; i < ahead; ++i) ask_for(i);
  std::size_t i = 0;
  for (; i + ahead < rows.size(); ++i) {
    ask_for(i + ahead);
    move_row(i);
  }
  for (; i < rows.size(); ++i) move_row(i);
}

template <std::size_t kMove>
[[gnu::always_inline]] inline void gather_narrow(std::byte* to, PickedRows rows,
                                                 std::size_t width) {
  if (width == kMove) return gather_narrow<kMove, true>(to, rows, width);
  gather_narrow<kMove, false>(to, rows, width);
}

// Rows of more than a line, in moves of which a row's last may overlap the one before.
[[gnu::always_inline]] inline void gather_wide(std::byte* to, PickedRows rows, std::size_t width) {
  constexpr std::size_t kMove = 32;
  const std::size_t rows_ahead = (kRowBytesAhead - 1) / width + 1;
  // A long row looks ahead in itself.
  const std::size_t lead = width > 2 * kRowBytesAhead ? kRowBytesAhead : 0;
  for (std::size_t i = 0; i < rows.size(); ++i, to += width) {
    const std::byte* row = rows[i];
    const std::byte* soon = rows.at_most(i + rows_ahead);
    std::size_t at = 0;
    const auto move_line = [&](const std::byte* wanted) __attribute__((always_inline)) {
      fetch_line(wanted);
      move_vector<kMove>(to + at, row + at);
      move_vector<kMove>(to + at + kMove, row + at + kMove);
    };
    for (; lead > 0 && at + lead + kRowLine <= width; at += kRowLine) move_line(row + at + lead);
    for (const std::size_t start = at; at + kRowLine <= width; at += kRowLine) {
      move_line(soon + at - start);
    }
    if (lead == 0) {
      if (at < width) fetch_line(soon + at);
      fetch_line(soon + width - 1);
    }
    if (at + kMove < width) move_vector<kMove>(to + at, row + at);
    if (at < width) move_vector<kMove>(to + width - kMove, row + width - kMove);
  }
}

[[gnu::always_inline]] inline void gather_any_rows(std::byte* to, PickedRows rows,
                                                   std::size_t width) {
  if (width > kRowLine) return gather_wide(to, rows, width);
  if (width >= 32) return gather_narrow<32>(to, rows, width);
  if (width >= 16) return gather_narrow<16>(to, rows, width);
  if (width >= 8) return gather_narrow<8>(to, rows, width);
  if (width >= 4) return gather_narrow<4>(to, rows, width);
  if (width >= 2) return gather_narrow<2>(to, rows, width);
  if (width == 1) return gather_narrow<1, true>(to, rows, width);
}

#ifdef __x86_64__
[[gnu::target("avx2"), gnu::always_inline]] inline void stream_line(std::byte* to,
                                                                    const std::byte* from) {
  const auto* in = reinterpret_cast<const __m256i*>(from);
  const __m256i first = _mm256_loadu_si256(in);
  const __m256i second = _mm256_loadu_si256(in + 1);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), first);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, second);
}
#endif

}  // namespace

void gather_rows_portable(std::byte* to, const std::byte* from, std::ptrdiff_t step,
                          std::size_t width, std::span<const std::int64_t> ids) {
  gather_any_rows(to, {from, step, ids}, width);
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void gather_rows_avx2(std::byte* to, const std::byte* from,
                                              std::ptrdiff_t step, std::size_t width,
                                              std::span<const std::int64_t> ids) {
  gather_any_rows(to, {from, step, ids}, width);
}

// A non-temporal store pays only if it fills its line at once. So a line that two rows share is put
// together first, from the last 64 bytes of one and the first 64 of the next.
[[gnu::target("avx2")]] void stream_rows_avx2(std::byte* to, const std::byte* from,
                                              std::ptrdiff_t step, std::size_t width,
                                              std::span<const std::int64_t> ids) {
  // Few long rows are in flight, so their pages are looked up earlier than their lines are fetched.
  constexpr std::size_t kLongRow = 1024;
  constexpr std::size_t kPagesAhead = 12;
  if (ids.empty()) return;
  const PickedRows rows{from, step, ids};
  const std::size_t rows_ahead = (kRowBytesAhead - 1) / width + 1;
  alignas(kRowLine) std::array<std::byte, 2 * kRowLine> seam{};
  std::size_t left_over = 0;  // of the row before, at the end of the seam's first half

  std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % kRowLine;
  std::memcpy(to, rows[0], at);
  to += at;
  for (std::size_t i = 0; i < rows.size(); ++i, at = 0) {
    const std::byte* row = rows[i];
    const std::byte* soon = rows.at_most(i + rows_ahead);
    if (width >= kLongRow) fetch_line(rows.at_most(i + kPagesAhead));
    fetch_line(soon);
    if (left_over > 0) {
      move_vector<32>(&seam[kRowLine], row);
      move_vector<32>(&seam[kRowLine + 32], row + 32);
      stream_line(to, &seam[kRowLine - left_over]);
      to += kRowLine;
      at = kRowLine - left_over;
      fetch_line(soon + at);
    }
    for (; at + kRowLine <= width; at += kRowLine, to += kRowLine) {
      fetch_line(soon + at + kRowLine - 1);
      stream_line(to, row + at);
    }
    left_over = width - at;
    if (left_over > 0) {
      fetch_line(soon + width - 1);
      move_vector<32>(&seam[0], row + width - kRowLine);
      move_vector<32>(&seam[32], row + width - 32);
    }
  }
  std::memcpy(to, &seam[kRowLine - left_over], left_over);
  _mm_sfence();
}
#endif

}  // namespace forebay::detail
