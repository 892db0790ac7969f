#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "forebay/array.hpp"

namespace forebay::detail {

// Every leaf starts on this boundary, on the host and on the device, as frameworks expect.
inline constexpr std::size_t kLeafAlignment = 256;

// Smaller leaves share one block and one transfer. From here up, rounding a block to whole pages
// wastes about 3% at most.
inline constexpr std::size_t kBigLeafBytes = std::size_t{128} << 10U;

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

constexpr std::size_t divide_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step;
}

// The size of a row-major array. Throws, in the name of `operation`, InvalidArgument for a
// negative extent and OutOfMemory for a size that no address space holds.
std::size_t dense_bytes(std::string_view operation, DType dtype, const Shape& shape);

// The same for a view, which must also describe readable memory.
std::size_t dense_bytes(std::string_view operation, const ArrayView& view);

// `strides` and `item` are in the same unit. No strides mean row-major.
inline bool is_row_major(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                         std::size_t item) {
  auto expected = static_cast<std::int64_t>(item);
  for (std::size_t axis = strides.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

// Whether the view's bytes already lie as Forebay delivers them.
bool is_dense(const ArrayView& view);

}  // namespace forebay::detail
