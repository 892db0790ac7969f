#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

namespace forebay {

// The type of one element. Forebay moves bytes: it never converts between dtypes.
struct DType {
  enum class Kind { kOpaque, kBool, kInt, kUInt, kFloat, kBFloat, kComplex };

  Kind kind = Kind::kOpaque;
  std::size_t bytes = 1;

  friend bool operator==(const DType&, const DType&) = default;
};

template <class T>
constexpr DType dtype_of() {
  using enum DType::Kind;
  static_assert(std::is_trivially_copyable_v<T>);
  if constexpr (std::is_same_v<T, bool>) {
    return {kBool, sizeof(T)};
  } else if constexpr (std::is_integral_v<T>) {
    return {std::is_signed_v<T> ? kInt : kUInt, sizeof(T)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return {kFloat, sizeof(T)};
  } else if constexpr (std::is_same_v<T, std::complex<float>> ||
                       std::is_same_v<T, std::complex<double>>) {
    return {kComplex, sizeof(T)};
  } else {
    return {kOpaque, sizeof(T)};
  }
}

using Shape = std::vector<std::int64_t>;

// Host memory for Forebay to read. Owns nothing, and needs no alignment.
struct ArrayView {
  const void* data = nullptr;  // the element at index zero
  DType dtype = {};
  Shape shape = {};
  std::vector<std::int64_t> strides = {};  // in bytes, of any sign; empty means row-major
  bool byte_swapped = false;               // stored in the other byte order
};

// Memory that Forebay delivers: row-major, in native byte order. Owns nothing.
struct Array {
  void* data = nullptr;  // a device address when the batch is on a GPU; null when empty
  DType dtype = {};
  Shape shape = {};
  std::size_t bytes = 0;
};

}  // namespace forebay
