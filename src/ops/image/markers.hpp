#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/image/picture.hpp"

namespace forebay::detail {

// What a JPEG file's markers say, without decoding anything.
struct JpegOutline {
  bool complete = false;            // it has its end marker, whatever follows that
  bool goes_on_after_scan = false;  // with more than restarts, comments and application data
  bool lossless = false;
  std::size_t scans = 0;
  int orientation = 1;  // as Pillow finds it in EXIF or else in XMP, or kUnclearOrientation

  // Throws BadSample for a file that no decoder should be given.
  void check() const;
};

bool is_jpeg(std::span<const std::uint8_t> file);

JpegOutline outline_jpeg(std::span<const std::uint8_t> file);

}  // namespace forebay::detail
