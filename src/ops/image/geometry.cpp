#include "ops/image/geometry.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/text.hpp"
#include "ops/shuffle.hpp"

namespace forebay::detail {
namespace {

class CropDraws {
 public:
  explicit CropDraws(std::uint64_t key) : key_(key) {}

  double between(double low, double high) {
    return low + (high - low) * static_cast<double>(next() >> 11U) * 0x1p-53;
  }

  // `length` pixels anywhere in `extent`.
  PixelRange place(std::int64_t length, std::int64_t extent) {
    const auto begin =
        static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(extent - length + 1));
    return {begin, begin + length};
  }

  [[nodiscard]] bool flips() const { return (keyed_hash(key_, 1, 0) >> 63U) != 0; }

 private:
  std::uint64_t next() { return keyed_hash(key_, 0, drawn_++); }

  std::uint64_t key_;
  std::uint64_t drawn_ = 0;
};

// Halves go to the even side, as in Python.
std::int64_t nearest_pixel(double value) { return std::llrint(std::min(value, 0x1p40)); }

// The columns and the rows.
std::pair<PixelRange, PixelRange> draw_crop(const CropOptions& crop, std::int64_t width,
                                            std::int64_t height, CropDraws& draws) {
  constexpr int kAttempts = 10;
  const auto [narrowest, widest] = crop.ratio;
  const auto across = static_cast<double>(width);
  const auto down = static_cast<double>(height);
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = across * down * draws.between(crop.scale[0], crop.scale[1]);
    const double ratio = std::exp(draws.between(std::log(narrowest), std::log(widest)));
    const std::int64_t w = nearest_pixel(std::sqrt(area * ratio));
    const std::int64_t h = nearest_pixel(std::sqrt(area / ratio));
    if (w > 0 && w <= width && h > 0 && h <= height) {
      const PixelRange rows = draws.place(h, height);
      return {draws.place(w, width), rows};
    }
  }
  const auto middle = [](double length, std::int64_t extent) {
    const std::int64_t pixels = std::clamp<std::int64_t>(nearest_pixel(length), 1, extent);
    return PixelRange{(extent - pixels) / 2, (extent - pixels) / 2 + pixels};
  };
  return {middle(down * widest, width), middle(across / narrowest, height)};
}

WindowAxis centre_of(std::int64_t extent, std::int64_t resized, std::int64_t wanted) {
  const std::int64_t spare = resized - wanted;
  const std::int64_t begin = spare < 0 ? spare / 2 : nearest_pixel(static_cast<double>(spare) / 2);
  return {{0, extent}, resized, {begin, begin + wanted}};
}

Window upright_window(const CropOptions& crop, std::int64_t width, std::int64_t height,
                      CropDraws& draws) {
  if (crop.random_crop) {
    const auto [columns, rows] = draw_crop(crop, width, height, draws);
    return {{columns, crop.width, {0, crop.width}}, {rows, crop.height, {0, crop.height}}};
  }
  auto [down, across] = crop.resize;
  if (across == 0) {
    const std::int64_t shorter = std::min(width, height);
    across = crop.resize[0] * width / shorter;
    down = crop.resize[0] * height / shorter;
  }
  return {centre_of(width, across, crop.width), centre_of(height, down, crop.height)};
}

void mirror(WindowAxis& axis, std::int64_t extent) {
  axis.source = {extent - axis.source.end, extent - axis.source.begin};
  axis.kept = {axis.resized - axis.kept.end, axis.resized - axis.kept.begin};
  axis.reversed = !axis.reversed;
}

}  // namespace

int Window::reduction() const {
  const std::int64_t room = std::min(x.source.size() / x.resized, y.source.size() / y.resized) / 2;
  return room >= 8 ? 8 : room >= 4 ? 4 : room >= 2 ? 2 : 1;
}

Window choose_window(const CropOptions& crop, const ImageHeader& header, std::uint64_t key) {
  if (header.width <= 0 || header.height <= 0) throw BadSample("has no pixels. Remove it.");
  if (header.width > kMaxPixels / header.height) {
    throw BadSample(concat("claims ", header.width, " x ", header.height,
                           " pixels, and the limit is ", kMaxPixels,
                           ". If that is true, scale it down."));
  }
  const int orientation = crop.exif_rotate ? header.orientation : 1;
  const bool transposed = orientation >= 5;
  CropDraws draws(key);
  Window window = transposed ? upright_window(crop, header.height, header.width, draws)
                             : upright_window(crop, header.width, header.height, draws);
  window.x.reversed = crop.random_flip && draws.flips();
  if (transposed) window = {window.y, window.x, true};
  if (orientation == 2 || orientation == 3 || orientation >= 7) mirror(window.x, header.width);
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7) {
    mirror(window.y, header.height);
  }
  return window;
}

}  // namespace forebay::detail
