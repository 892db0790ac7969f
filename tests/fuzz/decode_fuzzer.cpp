// Gives the decoder damaged JPEG files: decode_fuzzer SECONDS [FIRST_CASE]
//
// A case's number decides all of it, so a failure is repeated by starting from that number. The
// mutations know the format, since coverage could not guide them through the system's libjpeg.
#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <iostream>
#include <stdexcept>
#include <string>
#include <tuple>

#include "image_support.hpp"
#include "ops/image/jpeg.hpp"

namespace forebay::detail {
namespace {

constexpr std::uint64_t kCasesForAFile = 32;
constexpr std::int64_t kMaxFuzzedPixels = 1U << 20U;  // more would only be slow

std::uint64_t current_case = 0;

void name_the_case() {
  std::cerr << "Repeat it with: make fuzz FUZZ_FROM=" << current_case << '\n';
}

std::vector<std::ptrdiff_t> markers_in(const ImageBytes& file) {
  std::vector<std::ptrdiff_t> found{0};
  for (std::ptrdiff_t at = 1; at + 1 < std::ssize(file); ++at) {
    if (file[at] == 0xff && file[at + 1] != 0) found.push_back(at);
  }
  return found;
}

void mutate(std::mt19937_64& random, ImageBytes& file) {
  constexpr std::array<std::uint8_t, 16> kTelling{0,    1,    2,    3,    4,    8,    0x11, 0x22,
                                                  0x41, 0x7f, 0xc2, 0xc9, 0xd9, 0xda, 0xe1, 0xff};
  if (file.empty()) return;
  const std::vector<std::ptrdiff_t> markers = markers_in(file);
  const auto marker = [&] { return markers[random() % markers.size()]; };
  const auto place = [&] {
    return random() % 4 == 0 ? draw_from(random, 0, std::ssize(file) - 1)
                             : std::min(marker() + draw_from(random, 0, 31), std::ssize(file) - 1);
  };
  const auto [begin, end] = std::minmax({marker(), random() % 2 == 0 ? marker() : place()});
  switch (random() % 12) {
    case 0:  // cut short, perhaps with an end marker to hide it
      file.resize(static_cast<std::size_t>(place()));
      if (random() % 2 == 0) file.insert(file.end(), {0xff, 0xd9});
      break;
    case 1:
      file.erase(file.begin() + begin, file.begin() + end);
      break;
    case 2: {
      const ImageBytes piece(file.begin() + begin, file.begin() + end);
      file.insert(file.begin() + marker(), piece.begin(), piece.end());
      break;
    }
    case 3:
    case 4:  // the frame's size, components and subsampling
      for (const std::ptrdiff_t at : markers) {
        if (at + 18 >= std::ssize(file) || (file[at + 1] & 0xf5U) != 0xc0) continue;
        file[at + draw_from(random, 4, 18)] = kTelling[random() % kTelling.size()];
      }
      break;
    case 5:
    case 6:
    case 7:
      file[place()] = kTelling[random() % kTelling.size()];
      break;
    default:
      file[place()] ^= static_cast<std::uint8_t>(1U << random() % 8);
  }
}

bool would_be_slow(const ImageBytes& file) {
  std::int64_t pixels = 0;
  const auto look = [&](const ImageHeader& header) -> JpegPart {
    pixels = header.width * header.height;
    throw BadSample("");
  };
  try {
    JpegDecoder().decode(file, look);
  } catch (const BadSample&) {  // NOLINT(bugprone-empty-catch)
  }
  return pixels > kMaxFuzzedPixels && pixels <= kMaxPixels;
}

// A new decoder has buffers of the exact size, whose ends the sanitizer guards. A `plain` one has
// the portable resize and libjpeg's Huffman decoder.
bool decodes(const ImageBytes& file, const ImageOptions& image_options, bool plain,
             ImageBytes& sample) {
  try {
    auto* to = reinterpret_cast<std::byte*>(sample.data());
    const ResizeKernels& kernels = plain ? portable_resize_kernels() : best_resize_kernels();
    return ImageDecoder(image_options, kernels, plain ? SIZE_MAX : 0)
        .from_file(file, current_case, to);
  } catch (const BadSample&) {
    return false;
  }
}

bool run_case(const ImageBytes& original) {
  std::mt19937_64 random(current_case);
  ImageBytes mutated = original;
  const std::uint64_t mutations = random() % 5;
  for (std::uint64_t i = 0; i < mutations; ++i) mutate(random, mutated);
  const ImageBytes file(mutated.begin(), mutated.end());  // with no spare capacity
  if (would_be_slow(file)) return false;

  const ImageOptions image_options = random_options(random);
  const ImageBytes blank(image_options.image_bytes(), 0xa5);
  ImageBytes sample = blank;
  ImageBytes expected = blank;
  const bool decoded = decodes(file, image_options, false, sample);
  if (decodes(file, image_options, true, expected) != decoded || sample != expected) {
    throw std::logic_error("the same file gave two results");
  }
  if (!decoded && mutations == 0) throw std::logic_error("a sound file was refused");
  if (!decoded && sample != blank) throw std::logic_error("a refused file left part of an image");
  return decoded;
}

void fuzz(std::chrono::seconds duration, std::uint64_t first) {
  const auto until = std::chrono::steady_clock::now() + duration;
  std::uint64_t decoded = 0;
  ImageBytes original;
  for (current_case = first; std::chrono::steady_clock::now() < until; ++current_case) {
    if (original.empty() || current_case % kCasesForAFile == 0) {
      std::mt19937_64 random(~(current_case / kCasesForAFile));
      original = random_jpeg(random);
    }
    decoded += run_case(original) ? 1 : 0;
  }
  std::cout << "Nothing found in " << current_case - first << " files from case " << first
            << ", of which " << decoded << " were decoded.\n";
}

}  // namespace
}  // namespace forebay::detail

int main(int count, char** arguments) {
  using namespace forebay::detail;
  if (count != 2 && count != 3) {
    std::cerr << "usage: decode_fuzzer SECONDS [FIRST_CASE]\n";
    return 2;
  }
  std::ignore = std::signal(SIGABRT, [](int) { name_the_case(); });
  try {
    fuzz(std::chrono::seconds(std::stoi(arguments[1])), count == 3 ? std::stoull(arguments[2]) : 0);
  } catch (const std::exception& error) {
    std::cerr << "decode_fuzzer: " << error.what() << '\n';
    name_the_case();
    return 1;
  }
}
