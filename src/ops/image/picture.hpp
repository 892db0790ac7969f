#pragma once

#include <cerrno>
#include <cstdint>

#include "core/byte_buffer.hpp"
#include "ops/bad_sample.hpp"

namespace forebay::detail {

// No image may have more. It is where Pillow, too, refuses one.
inline constexpr std::int64_t kMaxPixels = 178'956'970;

inline BadSample image_needs_memory() {
  return BadSample("needs more memory than is left. Use fewer workers.", ENOMEM);
}

// The orientation of a file whose metadata is too unusual to be read here.
inline constexpr int kUnclearOrientation = 0;

// What is known of an image before it is decoded.
struct ImageHeader {
  std::int64_t width = 0;
  std::int64_t height = 0;
  int orientation = 1;  // EXIF's, from 1 to 8
};

// Pixels [begin, end) along one axis.
struct PixelRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

// Rows of interleaved RGB: all of an image, or a part. Owns nothing.
struct Pixels {
  const std::uint8_t* data = nullptr;
  std::int64_t stride = 0;
  std::int64_t left = 0;  // where `data` is in the image
  std::int64_t top = 0;

  [[nodiscard]] const std::uint8_t* at(std::int64_t x, std::int64_t y) const {
    return data + (y - top) * stride + (x - left) * 3;
  }
};

}  // namespace forebay::detail
