// Random images and options, for the tests and the fuzzer.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <span>
#include <vector>

#include "ops/image/decoder.hpp"

#ifdef FOREBAY_HAS_JPEG
#include <jpeglib.h>
#endif

namespace forebay::detail {

using ImageBytes = std::vector<std::uint8_t>;

inline std::int64_t draw_from(std::mt19937_64& random, std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(high - low + 1));
}

// Mostly small, and now and then tiny or long.
inline std::int64_t random_side(std::mt19937_64& random) {
  const std::uint64_t kind = random() % 8;
  return draw_from(random, 1, kind == 0 ? 3 : kind == 1 ? 300 : 70);
}

inline ImageOptions random_options(std::mt19937_64& random) {
  const auto coin = [&] { return random() % 2 == 0; };
  const auto side = [&] { return draw_from(random, 1, coin() ? 4 : 40); };
  ImageOptions image_options{.crop = {.height = side(),
                                      .width = side(),
                                      .random_crop = coin(),
                                      .resize = {side(), coin() ? 0 : side()},
                                      .random_flip = coin(),
                                      .exif_rotate = coin()}};
  if (random() % 4 == 0) image_options.crop.scale = {0, coin() ? 1e-3 : 1e30};
  if (random() % 4 == 0) image_options.crop.ratio = {coin() ? 1e-300 : 9, coin() ? 10 : 1e300};
  if (random() % 4 == 0) image_options.normalisation = {{1, 2, 3}, {-1, 0, 1}};
  return image_options;
}

#ifdef FOREBAY_HAS_JPEG

// Half of the time one that cameras use, and otherwise any that libjpeg can write.
inline void draw_sampling(std::mt19937_64& random, jpeg_compress_struct& info) {
  const std::span components(info.comp_info, static_cast<std::size_t>(info.num_components));
  const bool is_common = random() % 2 == 0;
  const auto factor = [&](int most) { return static_cast<int>(draw_from(random, 1, most)); };
  const auto divisor = [&](int of) {
    const int drawn = is_common ? 1 : factor(of);
    return of % drawn == 0 ? drawn : 1;
  };
  for (int blocks = C_MAX_BLOCKS_IN_MCU + 1; blocks > C_MAX_BLOCKS_IN_MCU;) {
    const int across = factor(is_common ? 2 : 4);
    const int down = factor(is_common ? 2 : 4);
    const std::size_t finest = is_common || random() % 4 != 0 ? 0 : components.size() - 1;
    blocks = 0;
    for (std::size_t i = 0; i < components.size(); ++i) {
      components[i].h_samp_factor = i == finest ? across : divisor(across);
      components[i].v_samp_factor = i == finest ? down : divisor(down);
      blocks += components[i].h_samp_factor * components[i].v_samp_factor;
    }
  }
}

// Of any colour space, subsampling, coding and EXIF orientation.
inline ImageBytes random_jpeg(std::mt19937_64& random) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* encoded = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &encoded, &size);

  const std::uint64_t kind = random() % 8;
  info.image_width = static_cast<JDIMENSION>(random_side(random));
  info.image_height = static_cast<JDIMENSION>(random_side(random));
  info.input_components = kind == 0 ? 1 : kind <= 2 ? 4 : 3;
  info.in_color_space = kind == 0 ? JCS_GRAYSCALE : kind <= 2 ? JCS_CMYK : JCS_RGB;
  jpeg_set_defaults(&info);
  if (kind == 2 || kind == 3) jpeg_set_colorspace(&info, kind == 2 ? JCS_YCCK : JCS_RGB);
  draw_sampling(random, info);
  jpeg_set_quality(&info, static_cast<int>(draw_from(random, 5, 120)), TRUE);
  if (random() % 4 == 0) jpeg_simple_progression(&info);
  if (random() % 4 == 0) info.restart_interval = static_cast<unsigned>(draw_from(random, 1, 9));
#ifdef C_ARITH_CODING_SUPPORTED
  info.arith_code = random() % 8 == 0 ? TRUE : FALSE;
#endif
  info.optimize_coding = !info.arith_code && random() % 2 == 0 ? TRUE : FALSE;
  jpeg_start_compress(&info, TRUE);

  ImageBytes exif{'E', 'x', 'i', 'f', 0, 0, 'M', 'M', 0, 42, 0, 0, 0, 8,  // the header
                  0,   1,   1,   18,  0, 3, 0,   0,   0, 1,  0, 1, 0, 0};
  exif[25] = static_cast<std::uint8_t>(draw_from(random, 1, 8));
  jpeg_write_marker(&info, JPEG_APP0 + 1, exif.data(), static_cast<unsigned>(exif.size()));
  ImageBytes row(std::size_t{info.image_width} * info.input_components, 128);
  const std::int64_t roughness = 1U << random() % 8;
  for (JSAMPROW line = row.data(); info.next_scanline < info.image_height;) {
    for (std::uint8_t& level : row) level += draw_from(random, -roughness, roughness);
    jpeg_write_scanlines(&info, &line, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  ImageBytes file(encoded, encoded + size);
  std::free(encoded);  // NOLINT(cppcoreguidelines-no-malloc)
  return file;
}

#endif

}  // namespace forebay::detail
