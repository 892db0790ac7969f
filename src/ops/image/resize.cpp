#include "ops/image/resize.hpp"

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace forebay::detail {
namespace {

constexpr int kHalfLevel = Filter::kWhole / 2;

std::int16_t weight_at(const std::int16_t* weights, int tap) {
  return weights[tap / 2 * Filter::kPairStep + tap % 2];
}

void blend_rows(const Filter& filter, std::size_t output, const std::uint8_t* rows,
                std::int64_t stride, std::size_t bytes, std::uint8_t* to) {
  const std::int16_t* weights = filter.weights.data() + filter.place_of(output);
  std::array<std::int32_t, 512> sums;
  for (std::size_t at = 0; at < bytes; at += sums.size()) {
    const std::size_t count = std::min(sums.size(), bytes - at);
    std::fill_n(sums.begin(), count, kHalfLevel);
    for (int tap = 0; tap < filter.taps[output]; ++tap) {
      const std::uint8_t* row = rows + (filter.first[output] + tap) * stride + at;
      const std::int16_t weight = weight_at(weights, tap);
      for (std::size_t i = 0; i < count; ++i) sums[i] += row[i] * weight;
    }
    for (std::size_t i = 0; i < count; ++i) {
      to[at + i] = static_cast<std::uint8_t>(static_cast<unsigned>(sums[i]) >> Filter::kBits);
    }
  }
}

void blend_columns(const Filter& filter, const std::uint8_t* row, std::uint8_t* to) {
  const std::size_t line = filter.first.size();
  for (std::size_t output = 0; output < line; ++output) {
    const std::int16_t* weights = filter.weights.data() + filter.place_of(output);
    const std::uint8_t* pixel = row + std::int64_t{3} * filter.first[output];
    std::array<std::int32_t, 3> sums{kHalfLevel, kHalfLevel, kHalfLevel};
    for (int tap = 0; tap < filter.taps[output]; ++tap, pixel += 3) {
      for (std::size_t c = 0; c < 3; ++c) sums[c] += pixel[c] * weight_at(weights, tap);
    }
    for (std::size_t c = 0; c < 3; ++c) {
      to[c * line + output] =
          static_cast<std::uint8_t>(static_cast<unsigned>(sums[c]) >> Filter::kBits);
    }
  }
}

[[gnu::always_inline]] inline void scale_to_floats(const std::uint8_t* __restrict from,
                                                   std::size_t count, float gain, float bias,
                                                   float* __restrict to) {
  for (std::size_t i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]) * gain + bias;
}

void to_floats(const std::uint8_t* from, std::size_t count, float gain, float bias, float* to) {
  scale_to_floats(from, count, gain, bias, to);
}

#ifdef __x86_64__
#define FOREBAY_AVX2_INLINE [[gnu::target("avx2"), gnu::always_inline]] inline

// 32 sums, in the order in which packing leaves them.
struct BlendSums {
  __m256i a, b, c, d;
};

FOREBAY_AVX2_INLINE BlendSums start_sums() {
  const __m256i half = _mm256_set1_epi32(kHalfLevel);
  return {half, half, half, half};
}

FOREBAY_AVX2_INLINE void add_products(__m256i& sum, __m256i pairs, __m256i weights) {
  sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, weights));
}

FOREBAY_AVX2_INLINE __m256i to_levels(const BlendSums& sums) {
  constexpr int kBits = Filter::kBits;
  return _mm256_packus_epi16(
      _mm256_packs_epi32(_mm256_srai_epi32(sums.a, kBits), _mm256_srai_epi32(sums.b, kBits)),
      _mm256_packs_epi32(_mm256_srai_epi32(sums.c, kBits), _mm256_srai_epi32(sums.d, kBits)));
}

FOREBAY_AVX2_INLINE __m256i load_vector(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

FOREBAY_AVX2_INLINE __m256i load_halves(const std::uint8_t* low, const std::uint8_t* high) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(high),
                             reinterpret_cast<const __m128i*>(low));
}

[[gnu::target("avx2")]] void blend_rows_avx2(const Filter& filter, std::size_t output,
                                             const std::uint8_t* rows, std::int64_t stride,
                                             std::size_t bytes, std::uint8_t* to) {
  if (bytes < 32) return blend_rows(filter, output, rows, stride, bytes, to);
  const std::int16_t* weights = filter.weights.data() + filter.place_of(output);
  const std::uint8_t* top = rows + filter.first[output] * stride;
  const int taps = filter.taps[output];
  const __m256i zero = _mm256_setzero_si256();
  for (std::size_t next = 0; next < bytes; next += 32) {
    const std::size_t at = std::min(next, bytes - 32);  // the last vector overlaps
    BlendSums sums = start_sums();
    const std::int16_t* pair = weights;
    for (int tap = 0; tap < taps; tap += 2, pair += Filter::kPairStep) {
      const std::uint8_t* row = top + tap * stride + at;
      const __m256i upper = load_vector(row);
      const __m256i lower = load_vector(tap + 1 < taps ? row + stride : row);
      const __m256i both = _mm256_broadcastd_epi32(_mm_loadu_si32(pair));
      const __m256i low = _mm256_unpacklo_epi8(upper, lower);
      const __m256i high = _mm256_unpackhi_epi8(upper, lower);
      add_products(sums.a, _mm256_unpacklo_epi8(low, zero), both);
      add_products(sums.b, _mm256_unpackhi_epi8(low, zero), both);
      add_products(sums.c, _mm256_unpacklo_epi8(high, zero), both);
      add_products(sums.d, _mm256_unpackhi_epi8(high, zero), both);
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), to_levels(sums));
  }
}

// Each half of `pixels` is one output's source. Takes the two pixels that `pick` names from each.
FOREBAY_AVX2_INLINE void add_two_taps(BlendSums& sums, const BlendSums& pixels, __m256i pick,
                                      const std::int16_t* weights) {
  const __m256i pairs = load_vector(weights);
  add_products(sums.a, _mm256_shuffle_epi8(pixels.a, pick), _mm256_shuffle_epi32(pairs, 0x00));
  add_products(sums.b, _mm256_shuffle_epi8(pixels.b, pick), _mm256_shuffle_epi32(pairs, 0x55));
  add_products(sums.c, _mm256_shuffle_epi8(pixels.c, pick), _mm256_shuffle_epi32(pairs, 0xaa));
  add_products(sums.d, _mm256_shuffle_epi8(pixels.d, pick), _mm256_shuffle_epi32(pairs, 0xff));
}

[[gnu::target("avx2")]] void blend_columns_avx2(const Filter& filter, const std::uint8_t* row,
                                                std::uint8_t* to) {
  const __m256i first_two = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i next_two = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  const __m256i by_channel = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  const __m256i halves_joined = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  const std::size_t line = filter.first.size();
  const std::size_t pairs = filter.pairs;
  const std::int32_t* first = filter.first.data();
  const std::int16_t* weights = filter.weights.data();
  for (std::size_t output = 0; output < line; output += Filter::kGroup, first += Filter::kGroup) {
    BlendSums sums = start_sums();
    for (std::size_t pair = 0; pair < pairs; pair += 2) {
      const auto source = [&](int i) { return row + 6 * pair + std::int64_t{3} * first[i]; };
      const BlendSums pixels{load_halves(source(0), source(4)), load_halves(source(1), source(5)),
                             load_halves(source(2), source(6)), load_halves(source(3), source(7))};
      add_two_taps(sums, pixels, first_two, weights);
      weights += Filter::kPairStep;
      if (pair + 1 == pairs) break;
      add_two_taps(sums, pixels, next_two, weights);
      weights += Filter::kPairStep;
    }
    const __m256i planes = _mm256_permutevar8x32_epi32(
        _mm256_shuffle_epi8(to_levels(sums), by_channel), halves_joined);
    const __m128i red_green = _mm256_castsi256_si128(planes);
    _mm_storeu_si64(to + output, red_green);
    _mm_storeu_si64(to + line + output, _mm_unpackhi_epi64(red_green, red_green));
    _mm_storeu_si64(to + 2 * line + output, _mm256_extracti128_si256(planes, 1));
  }
}

[[gnu::target("avx2")]] void to_floats_avx2(const std::uint8_t* from, std::size_t count, float gain,
                                            float bias, float* to) {
  scale_to_floats(from, count, gain, bias, to);
}

#undef FOREBAY_AVX2_INLINE
#endif

}  // namespace

const ResizeKernels& portable_resize_kernels() {
  static constexpr ResizeKernels kPortable{blend_rows, blend_columns, to_floats};
  return kPortable;
}

const ResizeKernels& best_resize_kernels() {
#ifdef __x86_64__
  static constexpr ResizeKernels kAvx2{blend_rows_avx2, blend_columns_avx2, to_floats_avx2};
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return portable_resize_kernels();
}

void Resizer::prepare(const Window& window, int reduction) {
  across_.build(window.x, reduction);
  down_.build(window.y, reduction);
  transposed_ = window.transposed;
}

// Rows are blended first, which takes whole vectors, and leaves one row to work on in the cache.
void Resizer::run(const Pixels& pixels, const std::optional<Normalisation>& normalisation,
                  std::byte* to) {
  const std::size_t width = across_.outputs;
  const std::size_t height = down_.outputs;
  const std::size_t plane = width * height;
  const std::size_t line = across_.first.size();
  const auto row_bytes = static_cast<std::size_t>(3 * columns().size());
  blended_.resize(row_bytes + 6 * across_.pairs + 16);
  lines_.resize(3 * line);
  auto* levels = normalisation ? planes_.resize(3 * plane) : reinterpret_cast<std::uint8_t*>(to);

  const std::uint8_t* corner = pixels.at(columns().begin, rows().begin);
  for (std::size_t y = 0; y < height; ++y) {
    kernels_.blend_rows(down_, y, corner, pixels.stride, row_bytes, blended_.data());
    kernels_.blend_columns(across_, blended_.data(), lines_.data());
    for (std::size_t c = 0; c < 3; ++c) {
      const std::uint8_t* from = lines_.data() + c * line;
      if (transposed_) {
        for (std::size_t x = 0; x < width; ++x) levels[c * plane + x * height + y] = from[x];
      } else {
        std::memcpy(levels + c * plane + y * width, from, width);
      }
    }
  }
  if (!normalisation) return;
  for (std::size_t c = 0; c < 3; ++c) {
    kernels_.to_floats(levels + c * plane, plane, normalisation->gain[c], normalisation->bias[c],
                       reinterpret_cast<float*>(to) + c * plane);
  }
}

}  // namespace forebay::detail
