#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace forebay::detail {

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
