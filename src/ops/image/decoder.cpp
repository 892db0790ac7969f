#include "ops/image/decoder.hpp"

#include "ops/image/markers.hpp"

namespace forebay::detail {

std::optional<Pixels> ImageDecoder::decode_crop(std::span<const std::uint8_t> file,
                                                std::uint64_t key) {
  if (!options_.decodes_jpeg) return std::nullopt;
  const auto choose = [&](const ImageHeader& header) -> std::optional<JpegPart> {
    if (options_.crop.exif_rotate && header.orientation == kUnclearOrientation) return {};
    const Window window = choose_window(options_.crop, header, key);
    resizer_.prepare(window, window.reduction());
    return JpegPart{window.reduction(), resizer_.columns(), resizer_.rows()};
  };
  return jpeg_.decode(file, choose);
}

bool ImageDecoder::from_file(std::span<const std::uint8_t> file, std::uint64_t key, std::byte* to) {
  const std::optional<Pixels> pixels = decode_crop(file, key);
  if (pixels) {
    resizer_.run(*pixels, options_.normalisation, to);
  } else if (is_jpeg(file)) {
    outline_jpeg(file).check();  // Pillow has no limit on scans
  }
  return pixels.has_value();
}

void ImageDecoder::from_pixels(const DecodedImage& image, std::uint64_t key, std::byte* to) {
  const Window window = choose_window(options_.crop, image.header, key);
  const auto reduced = [&](std::int64_t extent) { return (extent - 1) / image.reduction + 1; };
  if (image.reduction < 1 ||
      std::ssize(image.rgb) != 3 * reduced(image.header.width) * reduced(image.header.height)) {
    throw BadSample("has another size than its header says. Replace or remove it.");
  }
  resizer_.prepare(window, image.reduction);
  resizer_.run({image.rgb.data(), 3 * reduced(image.header.width)}, options_.normalisation, to);
}

}  // namespace forebay::detail
