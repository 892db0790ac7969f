#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/image/geometry.hpp"

namespace forebay::detail {

// The antialiased bilinear filter along one axis: what each output pixel takes of which source
// pixels. The weights are Pillow's, in fewer bits.
struct Filter {
  static constexpr unsigned kBits = 14;
  static constexpr int kWhole = 1U << kBits;  // a pixel's weights add up to this, or are all 0
  static constexpr std::size_t kGroup = 8;    // outputs that are worked on together
  static constexpr std::size_t kPairStep = 2 * kGroup;

  // For an image that is decoded `reduction` times smaller.
  void build(const WindowAxis& axis, int reduction);

  // An output's first two weights. Each further two are kPairStep on, so that a vector holds a
  // pair for each output of a group.
  [[nodiscard]] std::size_t place_of(std::size_t output) const {
    return output / kGroup * pairs * kPairStep + output % kGroup * 2;
  }

  std::size_t outputs = 0;
  PixelRange needed;      // of the source; never empty
  std::size_t pairs = 0;  // of weights, for each output; those past its taps are zero

  // These are filled up to whole groups.
  std::vector<std::int32_t> first;  // each output's first source pixel, from needed.begin
  std::vector<std::int32_t> taps;   // and how many it takes
  std::vector<std::int16_t> weights;
};

}  // namespace forebay::detail
