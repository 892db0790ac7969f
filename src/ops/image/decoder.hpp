#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "forebay/array.hpp"
#include "ops/image/geometry.hpp"
#include "ops/image/jpeg.hpp"
#include "ops/image/resize.hpp"

namespace forebay::detail {

// What is made of each image.
struct ImageOptions {
  CropOptions crop;
  std::optional<Normalisation> normalisation = std::nullopt;
  bool decodes_jpeg = true;  // or leaves that, like every other format, to the caller

  [[nodiscard]] DType dtype() const {
    return normalisation ? dtype_of<float>() : dtype_of<std::uint8_t>();
  }
  [[nodiscard]] std::size_t image_bytes() const {
    return static_cast<std::size_t>(3 * crop.height * crop.width) * dtype().bytes;
  }
};

// A whole image that something else has decoded, perhaps smaller.
struct DecodedImage {
  ImageHeader header;
  int reduction = 1;
  std::span<const std::uint8_t> rgb;
};

// Makes samples of images, with memory that it keeps from one to the next. For one thread.
//
// `key` decides what is random, and `to` has room for image_bytes(). The calls throw BadSample, and
// have then written nothing.
class ImageDecoder {
 public:
  explicit ImageDecoder(const ImageOptions& options,
                        const ResizeKernels& kernels = best_resize_kernels(),
                        std::size_t least_own_scan = JpegDecoder::kMinOwnScan)
      : options_(options), resizer_(kernels), jpeg_(least_own_scan) {}

  // False if something else has to decode this file.
  [[nodiscard]] bool from_file(std::span<const std::uint8_t> file, std::uint64_t key,
                               std::byte* to);
  void from_pixels(const DecodedImage& image, std::uint64_t key, std::byte* to);

  // The first half of from_file(): only the pixels that the sample is made of.
  [[nodiscard]] std::optional<Pixels> decode_crop(std::span<const std::uint8_t> file,
                                                  std::uint64_t key);

 private:
  const ImageOptions options_;
  Resizer resizer_;
  JpegDecoder jpeg_;
};

}  // namespace forebay::detail
