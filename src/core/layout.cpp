#include "core/layout.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "forebay/error.hpp"

namespace forebay::detail {

std::size_t dense_bytes(std::string_view operation, DType dtype, const Shape& shape) {
  constexpr std::size_t kAddressSpace = std::size_t{1} << 48U;
  if (std::ranges::any_of(shape, [](auto extent) { return extent < 0; })) {
    throw InvalidArgument(operation,
                          concat("the shape ", format_shape(shape), " has a negative extent."));
  }
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  std::size_t bytes = dtype.bytes;
  for (const auto extent : shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > kAddressSpace) {
      throw OutOfMemory(operation, concat("an array of shape ", format_shape(shape),
                                          " is larger than any memory. Use smaller batches."));
    }
  }
  return bytes;
}

std::size_t dense_bytes(std::string_view operation, const ArrayView& view) {
  const std::size_t bytes = dense_bytes(operation, view.dtype, view.shape);
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    throw InvalidArgument(
        operation, concat("an array of shape ", format_shape(view.shape), " has ",
                          view.strides.size(), " strides. Give one for each axis, or none."));
  }
  if (bytes > 0 && view.data == nullptr) {
    throw InvalidArgument(operation, concat("an array of shape ", format_shape(view.shape),
                                            " has a null data pointer."));
  }
  return bytes;
}

bool is_dense(const ArrayView& view) {
  return !view.byte_swapped && is_row_major(view.shape, view.strides, view.dtype.bytes);
}

}  // namespace forebay::detail
