#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

namespace forebay::detail {

// No image may have more. It is where Pillow, too, refuses one.
inline constexpr std::int64_t kMaxPixels = 178'956'970;

// One image cannot be had. what() goes on from the file's name: "is truncated. ..."
class BadImage : public std::runtime_error {
 public:
  explicit BadImage(const std::string& problem, int error_number = 0)
      : std::runtime_error(problem), code(error_number) {}

  int code;  // errno, if a system call failed
};

inline BadImage image_needs_memory() {
  return BadImage("needs more memory than is left. Use fewer workers.", ENOMEM);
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

// Bytes that are used over and over. Resizing neither keeps nor clears them.
class ByteBuffer {
 public:
  std::uint8_t* resize(std::size_t size) {
    constexpr std::size_t kMaxKept = std::size_t{32} << 20U;  // after one outsize image
    if (size > capacity_ || (capacity_ > kMaxKept && size < capacity_ / 4)) {
      data_.reset();
      size_ = capacity_ = 0;
      data_ = std::make_unique_for_overwrite<std::uint8_t[]>(size);
      capacity_ = size;
    }
    size_ = size;
    return data_.get();
  }

  [[nodiscard]] std::span<const std::uint8_t> bytes() const { return {data_.get(), size_}; }

 private:
  std::unique_ptr<std::uint8_t[]> data_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace forebay::detail
