#include "ops/image/markers.hpp"

#include <cstring>
#include <optional>
#include <string_view>

#include "core/text.hpp"

namespace forebay::detail {
namespace {

// Each scan is a pass over the whole image, and may take a few bytes. Encoders write about ten.
constexpr std::size_t kMaxScans = 256;

constexpr std::string_view kExifPrefix{"Exif\0\0", 6};
constexpr std::string_view kXmpPrefix{"http://ns.adobe.com/xap/1.0/\0", 29};

bool begins_with(std::span<const std::uint8_t> bytes, std::string_view prefix) {
  return bytes.size() >= prefix.size() &&
         std::memcmp(bytes.data(), prefix.data(), prefix.size()) == 0;
}

int orientation_from(std::size_t value) {
  return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
}

// Nothing if the block has no such tag.
std::optional<int> exif_orientation(std::span<const std::uint8_t> exif) {
  constexpr std::size_t kOrientationTag = 0x112, kShort = 3, kLong = 4, kEntryBytes = 12;
  while (begins_with(exif, kExifPrefix)) exif = exif.subspan(kExifPrefix.size());
  const bool big_endian = begins_with(exif, "MM");
  const auto number = [&](std::size_t at, std::size_t bytes) {  // zero past the end
    std::size_t value = 0;
    for (std::size_t i = 0; i < bytes && at + bytes <= exif.size(); ++i) {
      value = value << 8U | exif[big_endian ? at + i : at + bytes - 1 - i];
    }
    return value;
  };
  const std::size_t first = number(4, 4) + 2;
  const std::size_t end = first + number(first - 2, 2) * kEntryBytes;
  const bool is_tiff = (big_endian || begins_with(exif, "II")) && number(2, 2) == 42;
  if (!is_tiff || end > exif.size()) return kUnclearOrientation;
  std::optional<int> found;
  for (std::size_t entry = first; entry < end; entry += kEntryBytes) {
    if (number(entry, 2) != kOrientationTag) continue;
    const std::size_t type = number(entry + 2, 2);
    if ((type != kShort && type != kLong) || number(entry + 4, 4) != 1) return kUnclearOrientation;
    found = orientation_from(number(entry + 8, type == kShort ? 2 : 4));
  }
  return found;
}

// It may be an attribute or an element.
int xmp_orientation(std::span<const std::uint8_t> xmp) {
  constexpr std::string_view kName = "tiff:Orientation";
  std::string_view text(reinterpret_cast<const char*>(xmp.data()), xmp.size());
  for (std::size_t at = text.find(kName); at != std::string_view::npos; at = text.find(kName)) {
    text.remove_prefix(at + kName.size());
    const std::size_t digit = text.starts_with("=\"") ? 2 : text.starts_with('>') ? 1 : text.size();
    if (digit < text.size() && text[digit] >= '0' && text[digit] <= '9') {
      return orientation_from(static_cast<std::size_t>(text[digit] - '0'));
    }
  }
  return 1;
}

}  // namespace

void JpegOutline::check() const {
  if (scans > kMaxScans) {
    throw BadSample(
        concat("has ", scans, " scans, and the limit is ", kMaxScans, ". Encode it again."));
  }
}

bool is_jpeg(std::span<const std::uint8_t> file) { return begins_with(file, "\xff\xd8\xff"); }

JpegOutline outline_jpeg(std::span<const std::uint8_t> file) {
  constexpr std::uint8_t kFirstSegment = 0xc0, kFirstRestart = 0xd0, kStart = 0xd8, kEnd = 0xd9,
                         kScan = 0xda, kFirstApplication = 0xe0, kMetadata = 0xe1,
                         kLastApplication = 0xef, kComment = 0xfe, kFill = 0xff;
  JpegOutline outline;
  std::span<const std::uint8_t> exif;
  std::span<const std::uint8_t> xmp;
  while (file.size() >= 2) {
    const auto* found =
        static_cast<const std::uint8_t*>(std::memchr(file.data(), kFill, file.size() - 1));
    if (found == nullptr) break;
    file = file.subspan(static_cast<std::size_t>(found - file.data()) + 1);
    const std::uint8_t marker = file[0];
    if (marker == 0 || marker == kFill) continue;  // a stuffed byte, or padding
    if (marker >= kFirstRestart && marker < kStart) continue;
    outline.complete = marker == kEnd;
    if (outline.complete || file.size() < 3) break;
    const bool is_remark =
        marker == kComment || (marker >= kFirstApplication && marker <= kLastApplication);
    if (outline.scans > 0 && !is_remark) outline.goes_on_after_scan = true;
    if (marker < kFirstSegment || marker == kStart) continue;

    // A segment is skipped whole, since it may hold a thumbnail with markers of its own.
    const std::size_t length = std::size_t{file[1]} << 8U | file[2];
    if (length >= file.size()) break;
    if (length < 2) continue;
    const auto content = file.subspan(3, length - 2);
    if (marker == kMetadata && outline.scans == 0) {
      if (exif.empty() && begins_with(content, kExifPrefix)) exif = content;
      if (begins_with(content, kXmpPrefix)) xmp = content;
    }
    // Of the markers that begin a frame, every fourth is for a lossless one.
    if (marker < kFirstRestart && marker % 4 == 3) outline.lossless = true;
    outline.scans += marker == kScan ? 1 : 0;
    file = file.subspan(1 + length);
  }
  const std::optional<int> tagged = exif.empty() ? std::nullopt : exif_orientation(exif);
  outline.orientation = tagged ? *tagged : xmp_orientation(xmp);
  return outline;
}

}  // namespace forebay::detail
