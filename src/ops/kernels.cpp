#include "ops/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "ops/row_kernels.hpp"

// The portable loops are inlined into a caller with a wider target, and so vectorised for each.
// target_clones would do the same, but crashes under ThreadSanitizer.
#define FOREBAY_INLINE [[gnu::always_inline]] inline

namespace forebay::detail {
namespace {

using Offset = std::ptrdiff_t;

template <class T>
FOREBAY_INLINE void move_item(std::byte* to, const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  std::memcpy(to, &value, sizeof(T));
}

template <class T>
FOREBAY_INLINE void gather(std::byte* __restrict to, const std::byte* __restrict from, Offset count,
                           Offset step) {
  for (Offset i = 0; i < count; ++i) move_item<T>(to + i * Offset{sizeof(T)}, from + i * step);
}

// A step that the compiler knows becomes shuffles: flips, broadcasts and interleaved channels.
template <class T>
FOREBAY_INLINE void gather_row(std::byte* to, const std::byte* from, Offset count, Offset step) {
  constexpr Offset kItem = sizeof(T);
  switch (step) {
    case -kItem:
      return gather<T>(to, from, count, -kItem);
    case 0:
      return gather<T>(to, from, count, 0);
    case 2 * kItem:
      return gather<T>(to, from, count, 2 * kItem);
    case 3 * kItem:
      return gather<T>(to, from, count, 3 * kItem);
    case 4 * kItem:
      return gather<T>(to, from, count, 4 * kItem);
    default:
      return gather<T>(to, from, count, step);
  }
}

// Planar channels to interleaved ones.
template <class T, Offset kChannels>
FOREBAY_INLINE void interleave(std::byte* __restrict to, const std::byte* __restrict from,
                               Offset count, Offset channel_step) {
  constexpr Offset kItem = sizeof(T);
  for (Offset i = 0; i < count; ++i) {
    for (Offset c = 0; c < kChannels; ++c) {
      move_item<T>(to + (i * kChannels + c) * kItem, from + i * kItem + c * channel_step);
    }
  }
}

#ifdef __x86_64__
template <class T>
FOREBAY_INLINE void zip(__m128i a, __m128i b, __m128i& low, __m128i& high) {
  if constexpr (sizeof(T) == 1) {
    low = _mm_unpacklo_epi8(a, b), high = _mm_unpackhi_epi8(a, b);
  } else if constexpr (sizeof(T) == 2) {
    low = _mm_unpacklo_epi16(a, b), high = _mm_unpackhi_epi16(a, b);
  } else if constexpr (sizeof(T) == 4) {
    low = _mm_unpacklo_epi32(a, b), high = _mm_unpackhi_epi32(a, b);
  } else {
    low = _mm_unpacklo_epi64(a, b), high = _mm_unpackhi_epi64(a, b);
  }
}
#endif

// Transposes a square that is 16 bytes wide.
template <class T>
FOREBAY_INLINE void transpose_square(std::byte* to, Offset to_step, const std::byte* from,
                                     Offset from_step) {
  constexpr Offset kSide = 16 / sizeof(T);
#ifdef __x86_64__
  __m128i lines[kSide];
  for (Offset i = 0; i < kSide; ++i) std::memcpy(&lines[i], from + i * from_step, 16);
  for (Offset width = 1; width < kSide; width *= 2) {  // log2(side) perfect shuffles
    __m128i next[kSide];
    for (Offset i = 0; i < kSide / 2; ++i) {
      zip<T>(lines[i], lines[i + kSide / 2], next[2 * i], next[2 * i + 1]);
    }
    for (Offset i = 0; i < kSide; ++i) lines[i] = next[i];
  }
  for (Offset i = 0; i < kSide; ++i) std::memcpy(to + i * to_step, &lines[i], 16);
#else
  for (Offset i = 0; i < kSide; ++i) {
    gather<T>(to + i * to_step, from + i * Offset{sizeof(T)}, kSide, from_step);
  }
#endif
}

template <class T>
FOREBAY_INLINE void copy_plane(const Plane& plane) {
  constexpr Offset kItem = sizeof(T);
  constexpr Offset kSide = 16 / kItem;
  const auto rows = static_cast<Offset>(plane.rows);
  const auto columns = static_cast<Offset>(plane.columns);
  const Offset to_row = plane.to_row_step;
  const Offset from_row = plane.from_row_step;
  const Offset from_column = plane.from_column_step;
  std::byte* const to = plane.to;
  const std::byte* const from = plane.from;

  if (from_row == kItem && to_row == columns * kItem) {
    if (columns == 2) return interleave<T, 2>(to, from, rows, from_column);
    if (columns == 3) return interleave<T, 3>(to, from, rows, from_column);
    if (columns == 4) return interleave<T, 4>(to, from, rows, from_column);
  }
  Offset row = 0;
  if (kSide > 1 && from_row == kItem) {
    const Offset whole = columns / kSide * kSide;
    for (; row + kSide <= rows; row += kSide) {
      for (Offset c = 0; c < whole; c += kSide) {
        transpose_square<T>(to + row * to_row + c * kItem, to_row,
                            from + row * kItem + c * from_column, from_column);
      }
      for (Offset r = row; r < row + kSide && whole < columns; ++r) {
        gather<T>(to + r * to_row + whole * kItem, from + r * kItem + whole * from_column,
                  columns - whole, from_column);
      }
    }
  }
  for (; row < rows; ++row) {
    gather_row<T>(to + row * to_row, from + row * from_row, columns, from_column);
  }
}

FOREBAY_INLINE void copy_any_plane(const Plane& plane) {
  switch (plane.item) {
    case 1:
      return copy_plane<std::uint8_t>(plane);
    case 2:
      return copy_plane<std::uint16_t>(plane);
    case 4:
      return copy_plane<std::uint32_t>(plane);
    case 8:
      return copy_plane<std::uint64_t>(plane);
    case 16:
      return copy_plane<std::array<std::uint64_t, 2>>(plane);
    default:
      for (Offset row = 0; row < static_cast<Offset>(plane.rows); ++row) {
        for (Offset column = 0; column < static_cast<Offset>(plane.columns); ++column) {
          std::memcpy(plane.to + row * plane.to_row_step + column * plane.item,
                      plane.from + row * plane.from_row_step + column * plane.from_column_step,
                      plane.item);
        }
      }
  }
}

void copy_plain(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
}

void copy_swapped(std::byte* to, const std::byte* from, std::size_t bytes, std::size_t unit) {
  std::memmove(to, from, bytes);
  for (std::size_t at = 0; at < bytes; at += unit) std::reverse(to + at, to + at + unit);
}

void copy_strided(const Plane& plane) { copy_any_plane(plane); }

#ifdef __x86_64__
template <bool kStreaming>
[[gnu::target("avx2,prfchw")]] void copy_avx2(std::byte* to, const std::byte* from,
                                              std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kAhead = 2048;
  std::size_t at = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::memcpy(to, from, at);
  for (; at + kLine <= bytes; at += kLine) {
    const auto* in = reinterpret_cast<const __m256i*>(from + at);
    auto* out = reinterpret_cast<__m256i*>(to + at);
    const __m256i first = _mm256_loadu_si256(in);
    const __m256i second = _mm256_loadu_si256(in + 1);
    if constexpr (kStreaming) {
      _mm256_stream_si256(out, first);
      _mm256_stream_si256(out + 1, second);
    } else {
      const std::size_t soon = std::min(at + kAhead, bytes - 1);
      __builtin_prefetch(from + soon, 0, 2);
      __builtin_prefetch(to + soon, 1);
      _mm256_store_si256(out, first);
      _mm256_store_si256(out + 1, second);
    }
  }
  if constexpr (kStreaming) _mm_sfence();
  std::memcpy(to + at, from + at, bytes - at);
}

[[gnu::target("avx2")]] void copy_swapped_avx2(std::byte* to, const std::byte* from,
                                               std::size_t bytes, std::size_t unit) {
  std::size_t at = 0;
  if (16 % unit == 0) {
    const __m256i in_order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
    const __m256i order = _mm256_xor_si256(in_order, _mm256_set1_epi8(static_cast<char>(unit - 1)));
    for (; at + 32 <= bytes; at += 32) {
      const __m256i value = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), _mm256_shuffle_epi8(value, order));
    }
  }
  copy_swapped(to + at, from + at, bytes - at, unit);
}

[[gnu::target("avx2")]] void copy_strided_avx2(const Plane& plane) { copy_any_plane(plane); }
#endif

}  // namespace

const Kernels* kernels_for(Processor processor) {
  static constexpr Kernels kPortable{"portable",   copy_plain,           copy_plain, copy_swapped,
                                     copy_strided, gather_rows_portable, nullptr};
  if (processor == Processor::kAny) return &kPortable;
#ifdef __x86_64__
  static constexpr Kernels kCached{
      "avx2",           copy_avx2<false>, copy_avx2<false>, copy_swapped_avx2, copy_strided_avx2,
      gather_rows_avx2, nullptr};
  static constexpr Kernels kStreaming{"avx2, streaming", copy_avx2<true>,   copy_avx2<false>,
                                      copy_swapped_avx2, copy_strided_avx2, gather_rows_avx2,
                                      stream_rows_avx2};
  if (__builtin_cpu_supports("avx2")) return processor == Processor::kAvx2 ? &kCached : &kStreaming;
#endif
  return nullptr;
}

const Kernels& best_kernels() {
#ifdef __x86_64__
  const auto processor = __builtin_cpu_is("amd") ? Processor::kAvx2Streaming : Processor::kAvx2;
  if (const Kernels* kernels = kernels_for(processor)) return *kernels;
#endif
  return *kernels_for(Processor::kAny);
}

}  // namespace forebay::detail
