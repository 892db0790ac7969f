#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "ops/image/picture.hpp"

namespace forebay::detail {

// A list of files, in memory that outlives this. Any number of threads may read.
struct ImageFiles {
  static constexpr std::int64_t kMaxBytes = 1U << 30U;

  std::string prefix;                    // of every path
  std::string_view names;                // the rest of each, end to end
  std::span<const std::int64_t> bounds;  // of those, and so one more than there are files
  bool page_cache = true;

  // Reads a whole file. The index must be in range. Throws BadImage.
  void read(std::int64_t index, ByteBuffer& to) const;
};

}  // namespace forebay::detail
