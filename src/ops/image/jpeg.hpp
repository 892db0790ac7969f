#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "ops/image/picture.hpp"

namespace forebay::detail {

// A part of an image that is made `reduction` times smaller, with its size rounded up.
struct JpegPart {
  int reduction = 1;  // 1, 2, 4 or 8
  PixelRange columns;
  PixelRange rows;
};

// Such as "libjpeg-turbo 2.1.5". Nothing if the library was built without it.
std::optional<std::string> jpeg_library();

// Decodes into `buffer` the part that `choose` asks for, to the bytes that Pillow gives. Nothing
// large is allocated before `choose` returns, and it may throw.
//
// Returns nothing for a file that is no JPEG, or of a kind that this build cannot decode. Throws
// BadImage for one that is truncated anywhere, or is damaged in or above that part.
std::optional<Pixels> decode_jpeg(std::span<const std::uint8_t> file,
                                  const std::function<JpegPart(const ImageHeader&)>& choose,
                                  ByteBuffer& buffer);

}  // namespace forebay::detail
