#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/image/picture.hpp"

namespace forebay::detail {

// What a JPEG file's markers say, without decoding anything.
struct JpegOutline {
  bool complete = false;  // it has its end marker, whatever follows that
  std::size_t scans = 0;
  int orientation = 1;
  int process = 0;  // the n of its SOFn marker, such as 2 for a progressive file

  // Throws BadImage for a file that no decoder should be given.
  void check() const;
};

BadImage truncated_jpeg();

bool is_jpeg(std::span<const std::uint8_t> file);

// Coded data comes in runs, each of which a marker ends: one for each scan and restart interval.
// `run_ends` gets the offset of each such marker's last 0xff, for up to a million of them.
JpegOutline outline_jpeg(std::span<const std::uint8_t> file,
                         std::vector<std::size_t>* run_ends = nullptr);

// From 1 to 8, and 1 unless the EXIF block, with or without its "Exif" prefix, clearly says more.
int exif_orientation(std::span<const std::uint8_t> exif);

}  // namespace forebay::detail
