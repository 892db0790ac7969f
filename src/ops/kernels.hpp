#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace forebay::detail {

// A rectangle of elements to copy. Steps are in bytes; each destination row is dense.
struct Plane {
  std::byte* to;
  const std::byte* from;
  std::size_t rows;
  std::size_t columns;
  std::size_t item;
  std::ptrdiff_t to_row_step;
  std::ptrdiff_t from_row_step;
  std::ptrdiff_t from_column_step;
};

// The single-threaded inner loops, in one version for each kind of processor. No pointer needs
// any alignment.
struct Kernels {
  const char* name;

  // memcpy for a part of a copy that is too large for the cache.
  void (*copy_past_cache)(std::byte* to, const std::byte* from, std::size_t bytes);

  // memcpy by a loop of ordinary stores.
  void (*copy_looped)(std::byte* to, const std::byte* from, std::size_t bytes);

  // Copies while reversing each `unit` bytes. `to` may equal `from`.
  void (*copy_swapped)(std::byte* to, const std::byte* from, std::size_t bytes, std::size_t unit);

  void (*copy_strided)(const Plane& plane);

  // Puts rows of `width` bytes side by side. Row i starts at from + ids[i] * step.
  void (*gather_rows)(std::byte* to, const std::byte* from, std::ptrdiff_t step, std::size_t width,
                      std::span<const std::int64_t> ids);

  // The same with non-temporal stores, for rows of at least 64 bytes in a part of a gather that is
  // too large for the cache. Null where such stores do not pay.
  void (*stream_rows)(std::byte* to, const std::byte* from, std::ptrdiff_t step, std::size_t width,
                      std::span<const std::int64_t> ids);
};

enum class Processor {
  kAny,
  kAvx2,           // large copies are fastest with prefetches and ordinary stores: Intel
  kAvx2Streaming,  // large copies are fastest with non-temporal stores: AMD
};

// The kernels written for a kind of processor, or null if this one cannot run them.
const Kernels* kernels_for(Processor processor);

const Kernels& best_kernels();

}  // namespace forebay::detail
