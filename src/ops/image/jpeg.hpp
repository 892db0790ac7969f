#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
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

// For one thread. It keeps its memory from one file to the next.
class JpegDecoder {
 public:
  using Choose = std::function<std::optional<JpegPart>(const ImageHeader&)>;

  // A file of fewer bytes is left wholly to libjpeg, since HuffmanScan's tables take time to make.
  static constexpr std::size_t kMinOwnScan = 8192;

  explicit JpegDecoder(std::size_t least_own_scan = kMinOwnScan);
  JpegDecoder(const JpegDecoder&) = delete;
  ~JpegDecoder();

  // Decodes the part that `choose` asks for, to the bytes that Pillow gives. They last until the
  // next call. Nothing large is allocated before `choose` returns, and it may throw.
  //
  // Returns nothing if `choose` does, and for a file that is no JPEG, is of a kind that this build
  // cannot decode, or has a flaw that could change that part or make Pillow refuse the whole.
  // Throws BadSample for one of too many scans.
  std::optional<Pixels> decode(std::span<const std::uint8_t> file, const Choose& choose);

  // How many files HuffmanScan has read to the end of their part.
  [[nodiscard]] std::size_t own_scans() const { return own_scans_; }

 private:
  struct Entropy;

  // Whether the libjpeg that is loaded gives the same pixels with HuffmanScan as without it.
  static bool own_scan_matches_libjpeg();
  static bool trusts_own_scan();  // the same, found out once

  std::optional<Pixels> attempt(std::span<const std::uint8_t> file, const Choose& choose,
                                Entropy* entropy);

  std::size_t least_own_scan_;
  std::size_t own_scans_ = 0;
  std::unique_ptr<Entropy> entropy_;
  ByteBuffer buffer_;
};

}  // namespace forebay::detail
