#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/image/picture.hpp"

namespace forebay::detail {

// What a JPEG file's markers say, without decoding anything.
struct JpegOutline {
  bool complete = false;  // it has its end marker, whatever follows that
  std::size_t scans = 0;
  int orientation = 1;

  // Throws BadImage for a file that no decoder should be given.
  void check() const;
};

BadImage truncated_jpeg();

bool is_jpeg(std::span<const std::uint8_t> file);
JpegOutline outline_jpeg(std::span<const std::uint8_t> file);

// From 1 to 8, and 1 unless the EXIF block, with or without its "Exif" prefix, clearly says more.
int exif_orientation(std::span<const std::uint8_t> exif);

}  // namespace forebay::detail
