#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/image/picture.hpp"

namespace forebay::detail {

// One of a JPEG file's Huffman tables, made ready for decoding.
struct HuffmanTable {
  static constexpr unsigned kBits = 11;  // that are looked up at once

  // What the next kBits say of a block's AC coefficients: the `last` one, whose code ends in them,
  // and perhaps a whole one before it. Steps are from the previous coefficient, in zigzag order.
  struct Pair {
    std::uint8_t bits;  // of both, with their values
    std::uint8_t lead_step;
    std::uint8_t last_step;
    std::int16_t lead_value;
    std::uint16_t last_mask;  // of its value's bits
  };

  // As in the file: how many codes there are of 1 to 16 bits, and their symbols. Does nothing if
  // they are those of the last call. False if they make no code.
  [[nodiscard]] bool assign(std::span<const std::uint8_t, 16> new_counts,
                            std::span<const std::uint8_t, 256> new_symbols, bool is_ac);

  std::array<Pair, 1U << kBits> pairs;                 // only in an AC table
  std::array<std::uint16_t, 1U << kBits> short_codes;  // length << 8 | symbol, or 0 for a longer
  std::array<std::uint8_t, 16> counts;
  std::array<std::uint8_t, 256> symbols;
  std::size_t short_count = 0;
  std::size_t first_long_code = 0;  // in 16 bits
  bool assigned = false;
};

// Reads the coefficients of a sequential JPEG scan.
//
// That is most of the work of decoding a crop, since all that comes before it must be read too.
// This takes two coefficients in a step, and only measures the blocks that are not wanted, where
// libjpeg-turbo works out every value. It reads only flawless data, and leaves the rest to libjpeg.
class HuffmanScan {
 public:
  static constexpr std::size_t kMaxBlocks = 10;  // in a unit: JPEG's "MCU"

  struct Block {
    const HuffmanTable* dc = nullptr;
    const HuffmanTable* ac = nullptr;
    std::size_t component = 0;  // below 4
    bool wants_ac = true;
  };

  struct Plan {
    std::span<const std::uint8_t> data;  // from the scan's first byte to the file's last
    std::array<Block, kMaxBlocks> blocks = {};
    std::size_t block_count = 0;
    std::size_t restart_interval = 0;
    std::int64_t units_in_row = 0;
    PixelRange wanted_units;  // of each row
  };

  void start(const Plan& plan);

  // Reads the next unit. If it is wanted and `to` is not null, writes those coefficients of each
  // block that are not zero, in natural order. False at a flaw, after which it must start again.
  [[nodiscard]] bool read_unit(std::int16_t (*const* to)[64]);

 private:
  static constexpr std::size_t kWindowBytes = 8192;
  static constexpr std::size_t kMaxUnitBytes = kMaxBlocks * 64 * 4 + 16;  // with the look-ahead

  void fill_window();
  [[nodiscard]] bool restart();

  Plan plan_;  // its data is what has not come into the window
  std::int64_t column_ = 0;
  std::size_t units_read_ = 0;
  std::array<std::uint16_t, 4> last_dc_{};

  // The data without its stuffed bytes. A flawed unit may run past what is filled.
  std::array<std::uint8_t, kWindowBytes + kMaxUnitBytes> window_{};
  std::size_t filled_ = 0;
  std::size_t bit_ = 0;
  bool at_marker_ = false;
};

}  // namespace forebay::detail
