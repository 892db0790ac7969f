#include "ops/image/jpeg.hpp"

#ifdef FOREBAY_HAS_JPEG

#include <algorithm>
#include <array>
#include <atomic>
#include <csetjmp>
#include <cstdio>
#include <iterator>
#include <new>
#include <random>
#include <vector>

// clang-format off: jpeglib.h needs <cstdio>, and jerror.h needs jpeglib.h
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "core/text.hpp"
#include "ops/image/huffman.hpp"
#include "ops/image/markers.hpp"

namespace forebay::detail {
namespace {

struct FlawedScan : std::exception {};  // thrown where HuffmanScan gives up

// The start of the table through which libjpeg calls its entropy decoder. Its header, jpegint.h, is
// seldom installed. It is the same from libjpeg 6b to libjpeg-turbo 3.2, so the library that is
// loaded need not be the one that this was built with. That library is tried before it is trusted.
struct EntropyMethods {
  void (*start_pass)(j_decompress_ptr);
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW*);
};
constexpr bool kKnowsEntropyMethods = LIBJPEG_TURBO_VERSION_NUMBER < 4'000'000;

// One for each file: a second file would inherit the first one's tables.
class Decompressor {
 public:
  Decompressor() {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = give_up;
    errors_.emit_message = [](j_common_ptr common, int level) {
      if (level < 0 && loses_pixels(common->err->msg_code)) give_up(common);
    };
  }
  Decompressor(const Decompressor&) = delete;
  ~Decompressor() { jpeg_destroy_decompress(&info); }

  // Runs calls of libjpeg, which jumps back here when it fails. So `calls` must have nothing to
  // destroy. False if the file is damaged, or of a kind that the library does not support.
  template <class Calls>
  [[nodiscard]] bool run(const Calls& calls) {
    if (setjmp(landing_) != 0) {
      if (scan_is_flawed_) throw FlawedScan();
      if (errors_.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
      return false;
    }
    calls();
    return true;
  }

  // From here on libjpeg gets its coefficients from `scan`.
  void read_with(HuffmanScan& scan) {
    scan_ = &scan;
    auto* methods = reinterpret_cast<EntropyMethods*>(info.entropy);
    methods->decode_mcu = [](j_decompress_ptr from, JBLOCKROW* blocks) -> boolean {
      auto* self = static_cast<Decompressor*>(from->client_data);
      if (self->scan_->read_unit(blocks)) return TRUE;
      self->scan_is_flawed_ = true;
      std::longjmp(self->landing_, 1);
    };
  }

  [[nodiscard]] bool reads_own_scan() const { return scan_ != nullptr; }

  jpeg_decompress_struct info{};

 private:
  [[noreturn]] static void give_up(j_common_ptr common) {
    std::longjmp(static_cast<Decompressor*>(common->client_data)->landing_, 1);
  }

  // After these, libjpeg makes up pixels, which may differ between its versions. Other warnings are
  // of quirks that cameras commonly have.
  static bool loses_pixels(int warning) {
    return warning != JWRN_EXTRANEOUS_DATA && warning != JWRN_NOT_SEQUENTIAL &&
           warning != JWRN_JFIF_MAJOR && warning != JWRN_ADOBE_XFORM &&
           warning != JWRN_BOGUS_PROGRESSION;
  }

  jpeg_error_mgr errors_{};
  std::jmp_buf landing_{};
  HuffmanScan* scan_ = nullptr;
  bool scan_is_flawed_ = false;
};

// In place. Like Pillow, it takes the inks to be inverted, as Adobe's programs store them.
void cmyk_to_rgb(std::uint8_t* row, std::size_t width) {
  for (std::size_t x = 0; x < width; ++x) {
    const unsigned white = row[4 * x + 3];
    for (std::size_t c = 0; c < 3; ++c) {
      const unsigned ink = (255U - row[4 * x + c]) * white + 128;
      row[3 * x + c] = static_cast<std::uint8_t>(white - ((ink + (ink >> 8U)) >> 8U));
    }
  }
}

// libjpeg-turbo's cropping and skipping are relied on only for 4:4:4, 4:2:2, 4:4:0 and 4:2:0.
// Before 3.0, cropping a reduced 4x2 or 2x4 file left half of each row unwritten.
bool has_common_sampling(const jpeg_decompress_struct& info) {
  const std::span components(info.comp_info, static_cast<std::size_t>(info.num_components));
  return info.max_h_samp_factor <= 2 && info.max_v_samp_factor <= 2 &&
         std::ranges::all_of(components.subspan(1), [&](const jpeg_component_info& each) {
           return each.h_samp_factor * each.v_samp_factor == 1 ||
                  (each.h_samp_factor == components[0].h_samp_factor &&
                   each.v_samp_factor == components[0].v_samp_factor);
         });
}

// Colour is interpolated as though the image ended where the crop does, so that is kept away.
JDIMENSION crop_columns(jpeg_decompress_struct& info, PixelRange columns) {
  const std::int64_t margin = std::int64_t{2} * info.max_h_samp_factor;
  auto left = static_cast<JDIMENSION>(std::max<std::int64_t>(columns.begin - margin, 0));
  auto width =
      static_cast<JDIMENSION>(std::min<std::int64_t>(columns.end + margin, info.output_width)) -
      left;
  jpeg_crop_scanline(&info, &left, &width);
  return left;
}

void read_scanlines(jpeg_decompress_struct& info, PixelRange rows, std::uint8_t* to,
                    std::int64_t stride) {
  if (rows.begin > 0) jpeg_skip_scanlines(&info, static_cast<JDIMENSION>(rows.begin));
  std::array<JSAMPROW, 16> lines{};
  for (std::int64_t done = 0; done < rows.size();) {
    const std::int64_t wanted = std::min(std::ssize(lines), rows.size() - done);
    for (std::int64_t i = 0; i < wanted; ++i) lines[i] = to + (done + i) * stride;
    const JDIMENSION got =
        jpeg_read_scanlines(&info, lines.data(), static_cast<JDIMENSION>(wanted));
    if (got == 0) ERREXIT(&info, JERR_CANT_SUSPEND);
    for (JDIMENSION i = 0; i < got && info.out_color_space == JCS_CMYK; ++i) {
      cmyk_to_rgb(lines[i], info.output_width);
    }
    done += got;
  }
}

// libjpeg guesses what a progressive file lacks from the blocks around, and so from the crop.
bool lacks_scans(const jpeg_decompress_struct& info) {
  constexpr int kGuessed = 10;  // of each block's coefficients
  for (int c = 0; info.progressive_mode && c < info.num_components; ++c) {
    if (std::count(info.coef_bits[c], info.coef_bits[c] + kGuessed, 0) != kGuessed) return true;
  }
  return false;
}

// A 4:2:0 file of 96 x 48 pixels whose coded data is noise. It has no Huffman tables, so the
// standard ones apply, and in those any bits are a code unless nine ones come in a row.
std::vector<std::uint8_t> noise_jpeg() {
  constexpr std::array<std::uint8_t, 7> kStart{0xff, 0xd8, 0xff, 0xdb, 0, 67, 0};
  constexpr std::array<std::uint8_t, 19> kFrame{0xff, 0xc0, 0, 17, 8,    0, 48, 0,    96, 3,
                                                1,    0x22, 0, 2,  0x11, 0, 3,  0x11, 0};
  constexpr std::array<std::uint8_t, 14> kScan{0xff, 0xda, 0, 12,   3, 1,  0,
                                               2,    0x11, 3, 0x11, 0, 63, 0};
  std::vector<std::uint8_t> file(kStart.begin(), kStart.end());
  std::fill_n(std::back_inserter(file), DCTSIZE2, 1);
  std::ranges::copy(kFrame, std::back_inserter(file));
  std::ranges::copy(kScan, std::back_inserter(file));
  std::minstd_rand random(file.size());
  std::generate_n(std::back_inserter(file), 8192, [&] { return random() & 0xfeU; });
  file.push_back(0xff);
  file.push_back(0xd9);
  return file;
}

// The side of one of its blocks, once decoded.
int block_side(const jpeg_component_info& component) {
#if JPEG_LIB_VERSION >= 70
  return component.DCT_h_scaled_size;
#else
  return component.DCT_scaled_size;
#endif
}

}  // namespace

struct JpegDecoder::Entropy {
  // For a decompressor that has started, and been cropped. False unless its file is one sequential
  // Huffman scan.
  [[nodiscard]] bool start(jpeg_decompress_struct& info, int reduction, std::int64_t left) {
    if (info.arith_code || info.progressive_mode || jpeg_has_multiple_scans(&info)) return false;
    if (info.Ss != 0 || info.Se != DCTSIZE2 - 1) return false;  // lossless
    const std::int64_t unit_width =
        std::int64_t{DCTSIZE} / reduction * (info.comps_in_scan == 1 ? 1 : info.max_h_samp_factor);
    HuffmanScan::Plan plan{
        .data = {info.src->next_input_byte, info.src->bytes_in_buffer},
        .block_count = static_cast<std::size_t>(info.blocks_in_MCU),
        .restart_interval = info.restart_interval,
        .units_in_row = info.MCUs_per_row,
        .wanted_units = {left / unit_width, (left + info.output_width - 1) / unit_width + 1}};
    for (std::size_t i = 0; i < plan.block_count; ++i) {
      const auto member = static_cast<std::size_t>(info.MCU_membership[i]);
      const jpeg_component_info& component = *info.cur_comp_info[member];
      const auto ready = [](HuffmanTable& table, const JHUFF_TBL& given, bool is_ac) {
        return table.assign(std::span(given.bits).subspan<1>(), given.huffval, is_ac);
      };
      HuffmanTable& dc = dc_tables.at(component.dc_tbl_no);
      HuffmanTable& ac = ac_tables.at(component.ac_tbl_no);
      if (!ready(dc, *info.dc_huff_tbl_ptrs[component.dc_tbl_no], false) ||
          !ready(ac, *info.ac_huff_tbl_ptrs[component.ac_tbl_no], true)) {
        return false;
      }
      plan.blocks.at(i) = {&dc, &ac, member, block_side(component) > 1};
    }
    scan.start(plan);
    return true;
  }

  std::array<HuffmanTable, NUM_HUFF_TBLS> dc_tables;
  std::array<HuffmanTable, NUM_HUFF_TBLS> ac_tables;
  HuffmanScan scan;
};

std::optional<std::string> jpeg_library() {
  constexpr int kVersion = LIBJPEG_TURBO_VERSION_NUMBER;
  return concat("libjpeg-turbo ", kVersion / 1'000'000, ".", kVersion / 1000 % 1000, ".",
                kVersion % 1000);
}

bool JpegDecoder::own_scan_matches_libjpeg() {
  const std::vector<std::uint8_t> file = noise_jpeg();
  const auto entropy = std::make_unique_for_overwrite<Entropy>();
  JpegDecoder ours;
  JpegDecoder libjpeg;
  for (const int reduction : {1, 2, 4, 8}) {
    const JpegPart part{
        reduction, {56 / reduction, 72 / reduction}, {24 / reduction, 48 / reduction}};
    const auto choose = [&](const ImageHeader&) { return part; };
    try {
      if (!libjpeg.attempt(file, choose, nullptr) || !ours.attempt(file, choose, entropy.get()) ||
          !std::ranges::equal(ours.buffer_.bytes(), libjpeg.buffer_.bytes())) {
        return false;
      }
    } catch (const FlawedScan&) {
      return false;
    }
  }
  return true;
}

bool JpegDecoder::trusts_own_scan() {
  // No lock, which a fork could leave held. Threads that come together each make the check.
  enum class Trust { kUnknown, kYes, kNo };
  static constinit std::atomic<Trust> trust = kKnowsEntropyMethods ? Trust::kUnknown : Trust::kNo;
  if (trust == Trust::kUnknown) trust = own_scan_matches_libjpeg() ? Trust::kYes : Trust::kNo;
  return trust == Trust::kYes;
}

std::optional<Pixels> JpegDecoder::decode(std::span<const std::uint8_t> file,
                                          const Choose& choose) {
  if (!is_jpeg(file)) return std::nullopt;
  if (file.size() >= least_own_scan_ && trusts_own_scan()) {
    if (!entropy_) entropy_ = std::make_unique_for_overwrite<Entropy>();
    try {
      return attempt(file, choose, entropy_.get());
    } catch (const FlawedScan&) {  // NOLINT(bugprone-empty-catch): libjpeg says whether it matters
    }
  }
  return attempt(file, choose, nullptr);
}

std::optional<Pixels> JpegDecoder::attempt(std::span<const std::uint8_t> file, const Choose& choose,
                                           Entropy* entropy) {
  Decompressor jpeg;
  jpeg_decompress_struct& info = jpeg.info;
  const auto read_header = [&] {
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, file.data(), file.size());
    jpeg_read_header(&info, TRUE);
  };
  if (!jpeg.run(read_header)) return std::nullopt;

  const JpegOutline outline = outline_jpeg(file);
  const std::optional<JpegPart> chosen =
      choose({info.image_width, info.image_height, outline.orientation});
  outline.check();
  // Decoding stops at the part's last row, so it would not meet what is wrong below that. A file of
  // several scans is read to its end at the start.
  if (!chosen || !outline.complete) return std::nullopt;
  if (outline.goes_on_after_scan && !jpeg_has_multiple_scans(&info)) return std::nullopt;
  const JpegPart& part = *chosen;

  const bool can_crop = has_common_sampling(info);
  const PixelRange rows{can_crop ? part.rows.begin : 0, part.rows.end};
  Pixels pixels{.top = rows.begin};
  const auto start = [&] {
    info.out_color_space = info.num_components == 4 ? JCS_CMYK : JCS_EXT_RGB;
    info.scale_num = 1;
    info.scale_denom = static_cast<unsigned>(part.reduction);
    jpeg_start_decompress(&info);
    if (can_crop) pixels.left = crop_columns(info, part.columns);
  };
  if (!jpeg.run(start) || lacks_scans(info)) return std::nullopt;
  if (info.output_width < part.columns.end - pixels.left || info.output_height < part.rows.end ||
      info.output_height != (info.image_height + part.reduction - 1) / part.reduction) {
    return std::nullopt;  // a lossless file, which cannot be reduced
  }
  if (entropy && entropy->start(info, part.reduction, pixels.left)) jpeg.read_with(entropy->scan);
  pixels.stride = std::int64_t{info.output_width} * info.output_components;
  std::uint8_t* to = buffer_.resize(static_cast<std::size_t>(pixels.stride * rows.size()));
  pixels.data = to;
  if (!jpeg.run([&] { read_scanlines(info, rows, to, pixels.stride); })) return std::nullopt;
  own_scans_ += jpeg.reads_own_scan() ? 1 : 0;
  return pixels;
}

}  // namespace forebay::detail

#else

namespace forebay::detail {

struct JpegDecoder::Entropy {};

std::optional<std::string> jpeg_library() { return std::nullopt; }

std::optional<Pixels> JpegDecoder::decode(std::span<const std::uint8_t> /*file*/,
                                          const Choose& /*choose*/) {
  return std::nullopt;
}

}  // namespace forebay::detail

#endif

namespace forebay::detail {

JpegDecoder::JpegDecoder(std::size_t least_own_scan) : least_own_scan_(least_own_scan) {}
JpegDecoder::~JpegDecoder() = default;

}  // namespace forebay::detail
