#include "ops/image/markers.hpp"

#include <cstring>
#include <string_view>

#include "core/text.hpp"

namespace forebay::detail {
namespace {

// Each scan is a pass over the whole image, and may take a few bytes. Encoders write about ten.
constexpr std::size_t kMostScans = 256;
constexpr std::size_t kMostRuns = std::size_t{1} << 20U;

constexpr std::string_view kExifPrefix{"Exif\0\0", 6};

bool begins_with(std::span<const std::uint8_t> bytes, std::string_view prefix) {
  return bytes.size() >= prefix.size() &&
         std::memcmp(bytes.data(), prefix.data(), prefix.size()) == 0;
}

// Three of the markers among the SOFs are something else.
bool is_frame(std::uint8_t marker) {
  return marker >= 0xc0 && marker <= 0xcf && marker != 0xc4 && marker != 0xc8 && marker != 0xcc;
}

}  // namespace

BadImage truncated_jpeg() { return BadImage("is truncated. Copy or download it again."); }

void JpegOutline::check() const {
  if (!complete) throw truncated_jpeg();
  if (scans > kMostScans) {
    throw BadImage(
        concat("has ", scans, " scans, and the limit is ", kMostScans, ". Encode it again."));
  }
}

bool is_jpeg(std::span<const std::uint8_t> file) { return begins_with(file, "\xff\xd8\xff"); }

JpegOutline outline_jpeg(std::span<const std::uint8_t> file, std::vector<std::size_t>* run_ends) {
  constexpr std::uint8_t kFirstSegment = 0xc0, kFirstRestart = 0xd0, kStart = 0xd8, kEnd = 0xd9,
                         kScan = 0xda, kExif = 0xe1, kFill = 0xff;
  const std::uint8_t* const start = file.data();
  JpegOutline outline;
  bool has_exif = false;
  bool in_scan = false;
  while (file.size() >= 2) {
    const auto* found =
        static_cast<const std::uint8_t*>(std::memchr(file.data(), kFill, file.size() - 1));
    if (found == nullptr) break;
    file = file.subspan(static_cast<std::size_t>(found - file.data()) + 1);
    const std::uint8_t marker = file[0];
    if (marker < kFirstSegment || marker == kFill) continue;  // a stuffed byte, or padding
    if (in_scan && run_ends != nullptr && run_ends->size() < kMostRuns) {
      run_ends->push_back(static_cast<std::size_t>(found - start));
    }
    if (marker >= kFirstRestart && marker <= kStart) continue;
    outline.complete = marker == kEnd;
    if (outline.complete || file.size() < 3) break;

    // A segment is skipped whole, since it may hold a thumbnail with markers of its own.
    const std::size_t length = std::size_t{file[1]} << 8U | file[2];
    if (length >= file.size()) break;
    if (length < 2) continue;
    const auto content = file.subspan(3, length - 2);
    if (marker == kExif && !has_exif && outline.scans == 0 && begins_with(content, kExifPrefix)) {
      has_exif = true;
      outline.orientation = exif_orientation(content);
    }
    if (is_frame(marker) && outline.scans == 0) outline.process = marker - kFirstSegment;
    in_scan = marker == kScan;
    outline.scans += in_scan ? 1 : 0;
    file = file.subspan(1 + length);
  }
  return outline;
}

int exif_orientation(std::span<const std::uint8_t> exif) {
  constexpr std::size_t kOrientationTag = 0x112, kShort = 3, kLong = 4, kEntryBytes = 12;
  while (begins_with(exif, kExifPrefix)) exif = exif.subspan(kExifPrefix.size());
  const bool big_endian = begins_with(exif, "MM");
  if (!big_endian && !begins_with(exif, "II")) return 1;
  const auto number = [&](std::size_t at, std::size_t bytes) {  // zero past the end
    std::size_t value = 0;
    for (std::size_t i = 0; i < bytes && at + bytes <= exif.size(); ++i) {
      value = value << 8U | exif[big_endian ? at + i : at + bytes - 1 - i];
    }
    return value;
  };
  const std::size_t directory = number(4, 4);
  for (std::size_t i = 0, entries = number(directory, 2); i < entries; ++i) {
    const std::size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const std::size_t type = number(entry + 2, 2);
    const std::size_t value = number(entry + 8, type == kShort ? 2 : type == kLong ? 4 : 0);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

}  // namespace forebay::detail
