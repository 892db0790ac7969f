#pragma once

#include <array>
#include <cstdint>

#include "ops/image/picture.hpp"

namespace forebay::detail {

// Which part of each image is wanted, and at what size. It follows torchvision's Resize with
// CenterCrop, or its RandomResizedCrop.
struct CropOptions {
  std::int64_t height = 224;
  std::int64_t width = 224;
  bool random_crop = false;

  // Before a centre crop: the height and the width, or the shorter side and zero.
  std::array<std::int64_t, 2> resize = {224, 0};

  // The bounds of a random crop's share of the area, and of its width over its height.
  std::array<double, 2> scale = {0.08, 1.0};
  std::array<double, 2> ratio = {3.0 / 4, 4.0 / 3};

  bool random_flip = false;
  bool exif_rotate = false;
};

// The `source` pixels are resized to `resized`, and of those `kept` are delivered. Where that
// reaches past either end, it is black.
struct WindowAxis {
  PixelRange source;
  std::int64_t resized = 0;
  PixelRange kept;
  bool reversed = false;
};

// What to make of one image, along its axes as it is stored.
struct Window {
  WindowAxis x;
  WindowAxis y;
  bool transposed = false;

  // 1, 2, 4 or 8: how much smaller it may be decoded, and still be twice what it is resized to.
  [[nodiscard]] int reduction() const;
};

// `key` decides the crop and the flip. Saved loader states resume those, so they must never change.
// Throws BadSample for an image of no pixels, or of more than kMaxPixels.
Window choose_window(const CropOptions& crop, const ImageHeader& header, std::uint64_t key);

}  // namespace forebay::detail
