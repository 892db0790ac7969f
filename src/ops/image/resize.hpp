#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ops/image/filter.hpp"
#include "ops/image/geometry.hpp"

namespace forebay::detail {

// The inner loops of a resize. Every set gives the same bytes.
struct ResizeKernels {
  // Blends `bytes` of the rows that the filter names for one output.
  void (*blend_rows)(const Filter& filter, std::size_t output, const std::uint8_t* rows,
                     std::int64_t stride, std::size_t bytes, std::uint8_t* to);

  // Makes a row for each channel, filter.first.size() bytes long, of a row of RGB. It reads up to
  // 6 * filter.pairs + 16 bytes past that row's end.
  void (*blend_columns)(const Filter& filter, const std::uint8_t* row, std::uint8_t* to);

  void (*to_floats)(const std::uint8_t* from, std::size_t count, float gain, float bias, float* to);
};

const ResizeKernels& portable_resize_kernels();
const ResizeKernels& best_resize_kernels();

// A channel's float is its byte * gain + bias.
struct Normalisation {
  std::array<float, 3> gain;
  std::array<float, 3> bias;
};

// Crops, resizes, flips and turns an image, and writes it as three planes. For one thread.
//
// The libraries that can be had at build time do less. libyuv and stb_image_resize 1 have no
// vectorised triangle filter that widens with the scale, swscale and OpenCV place or weigh pixels
// otherwise than Pillow, and each would need more passes for the flip and the planes.
class Resizer {
 public:
  explicit Resizer(const ResizeKernels& kernels) : kernels_(kernels) {}

  void prepare(const Window& window, int reduction);

  // What run() will read of the reduced image.
  [[nodiscard]] PixelRange columns() const { return across_.needed; }
  [[nodiscard]] PixelRange rows() const { return down_.needed; }

  // Writes bytes, or floats if there is a normalisation.
  void run(const Pixels& pixels, const std::optional<Normalisation>& normalisation, std::byte* to);

 private:
  const ResizeKernels& kernels_;
  Filter across_;
  Filter down_;
  bool transposed_ = false;
  std::vector<std::uint8_t> blended_;
  std::vector<std::uint8_t> lines_;
  ByteBuffer planes_;
};

}  // namespace forebay::detail
