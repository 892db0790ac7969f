#include "ops/image/huffman.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace forebay::detail {
namespace {

constexpr unsigned kLookupBits = HuffmanTable::kBits;
constexpr unsigned kLastPlace = 63;
constexpr unsigned kEndStep = 128;  // of the symbol that ends a block

// From zigzag order to natural. As in libjpeg, a run that overshoots lands on the last coefficient.
// The end of a block lands on the DC coefficient, which is written afterwards.
constexpr auto kNaturalPlace = [] {
  std::array<std::uint8_t, 256> places{};
  std::size_t next = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int i = std::max(0, diagonal - 7); i <= std::min(diagonal, 7); ++i) {
      const int row = diagonal % 2 == 1 ? i : diagonal - i;
      places[next++] = static_cast<std::uint8_t>(8 * row + diagonal - row);
    }
  }
  while (next < kEndStep) places[next++] = kLastPlace;
  return places;
}();

constexpr unsigned step_of(unsigned symbol) {
  return symbol % 16 == 0 && symbol != 0xf0 ? kEndStep : symbol / 16 + 1;
}

constexpr unsigned mask_of(unsigned symbol) { return (1U << symbol % 16) - 1; }

// The lower half of a size's codes stand for negative values.
[[gnu::always_inline]] inline std::int16_t coefficient_of(std::uint64_t bits, unsigned mask) {
  const auto raw = static_cast<std::uint32_t>(bits & mask);
  const std::uint32_t if_negative = 0U - ((2 * raw - mask) >> 31U);  // a branch is a coin toss
  return static_cast<std::int16_t>(raw - (mask & if_negative));
}

HuffmanTable::Pair pair_for(const HuffmanTable& table, unsigned bits) {
  const unsigned lead = table.short_codes[bits];
  if (lead == 0) return {0, kLastPlace, 0, 0, 0};
  const auto ending_in = [](unsigned code, unsigned before, unsigned step) {
    return HuffmanTable::Pair{.bits = static_cast<std::uint8_t>(before + code / 256 + code % 16),
                              .lead_step = static_cast<std::uint8_t>(std::max(step, 1U)),
                              .last_step = static_cast<std::uint8_t>(step + step_of(code % 256)),
                              .lead_value = 0,
                              .last_mask = static_cast<std::uint16_t>(mask_of(code))};
  };
  const HuffmanTable::Pair alone = ending_in(lead, 0, 0);  // its lead is a zero in the next place
  if (alone.bits >= kLookupBits || alone.last_step == kEndStep) return alone;
  const unsigned last = table.short_codes[(bits << alone.bits) % table.short_codes.size()];
  if (last == 0 || alone.bits + last / 256 > kLookupBits) return alone;
  HuffmanTable::Pair pair = ending_in(last, alone.bits, alone.last_step);
  pair.lead_value = coefficient_of(bits >> (kLookupBits - alone.bits), alone.last_mask);
  return pair;
}

// Each step fills it and takes at most 31 bits. So the next code is there before the next filling,
// and looking it up need not wait for that.
class BitReader {
 public:
  BitReader(const std::uint8_t* data, std::size_t bit) : next_(data + bit / 8) {
    fill();
    drop(bit % 8);
  }

  [[gnu::always_inline]] void fill() {
    std::uint64_t word = 0;
    std::memcpy(&word, next_, sizeof word);
    if constexpr (std::endian::native == std::endian::little) word = __builtin_bswap64(word);
    bits_ |= word >> count_;
    next_ += (63 - count_) / 8;
    count_ |= 56U;
  }

  [[nodiscard]] std::uint64_t peek(unsigned count) const { return bits_ >> (64 - count); }

  void drop(unsigned count) {
    bits_ <<= count;
    count_ -= count;
  }

  // Takes a code and its value. False if there is no such code.
  [[gnu::always_inline]] bool take(const HuffmanTable& table, unsigned& symbol,
                                   std::int16_t& value) {
    unsigned code = table.short_codes[peek(kLookupBits)];
    if (code == 0) code = long_code(table, peek(16));
    if (code == 0) return false;
    fill();
    symbol = code % 256;
    const unsigned length = code / 256 + code % 16;
    value = coefficient_of(peek(length), mask_of(code));
    drop(length);
    return true;
  }

  [[nodiscard]] std::size_t bit_in(const std::uint8_t* data) const {
    return 8 * static_cast<std::size_t>(next_ - data) - count_;
  }

 private:
  [[gnu::always_inline]] static unsigned long_code(const HuffmanTable& table, std::uint64_t bits) {
    std::size_t index = table.short_count;
    bits -= table.first_long_code;
    for (unsigned length = kLookupBits + 1; length <= 16; ++length) {
      const unsigned count = table.counts[length - 1];
      const std::uint64_t among = bits >> (16 - length);
      if (among < count) return length << 8U | table.symbols[index + among];
      bits -= count << (16 - length);
      index += count;
    }
    return 0;
  }

  const std::uint8_t* next_;
  std::uint64_t bits_ = 0;
  unsigned count_ = 0;
};

template <bool kKeeps>
[[gnu::always_inline]] inline bool read_ac(BitReader& reader, const HuffmanTable& table,
                                           std::int16_t* to) {
  for (std::size_t place = 0; place < kLastPlace;) {
    const HuffmanTable::Pair& pair = table.pairs[reader.peek(kLookupBits)];
    const std::size_t lead_place = place + pair.lead_step;
    std::int16_t value = 0;
    if (lead_place < kLastPlace) [[likely]] {
      const unsigned bits = pair.bits;
      reader.fill();
      place += pair.last_step;
      if constexpr (kKeeps) {
        value = coefficient_of(reader.peek(bits), pair.last_mask);
        to[kNaturalPlace[lead_place]] = pair.lead_value;
      }
      reader.drop(bits);
    } else {  // a long code, or the lead may be the block's last
      unsigned symbol = 0;
      if (!reader.take(table, symbol, value)) return false;
      place += step_of(symbol);
    }
    if constexpr (kKeeps) to[kNaturalPlace[place]] = value;
  }
  return true;
}

struct UnitToRead {
  std::span<const HuffmanScan::Block> blocks;
  const std::uint8_t* data;
  std::size_t& bit;
  std::array<std::uint16_t, 4>& last_dc;
  std::int16_t (*const* to)[64];
};

[[gnu::always_inline]] inline bool read_blocks(const UnitToRead& unit) {
  BitReader reader(unit.data, unit.bit);
  for (std::size_t i = 0; i < unit.blocks.size(); ++i) {
    const HuffmanScan::Block& block = unit.blocks[i];
    unsigned symbol = 0;
    std::int16_t change = 0;
    if (!reader.take(*block.dc, symbol, change)) return false;
    unit.last_dc[block.component] += change;
    std::int16_t* to = unit.to != nullptr ? *unit.to[i] : nullptr;
    if (!(to != nullptr && block.wants_ac ? read_ac<true>(reader, *block.ac, to)
                                          : read_ac<false>(reader, *block.ac, nullptr))) {
      return false;
    }
    if (to != nullptr) to[0] = static_cast<std::int16_t>(unit.last_dc[block.component]);
  }
  unit.bit = reader.bit_in(unit.data);
  return true;
}

#ifdef __x86_64__
[[gnu::target("bmi,bmi2")]] bool read_blocks_bmi2(const UnitToRead& unit) {
  return read_blocks(unit);
}
#endif

bool read_blocks_fastest(const UnitToRead& unit) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("bmi2")) return read_blocks_bmi2(unit);
#endif
  return read_blocks(unit);
}

}  // namespace

bool HuffmanTable::assign(std::span<const std::uint8_t, 16> new_counts,
                          std::span<const std::uint8_t, 256> new_symbols, bool is_ac) {
  if (assigned && std::equal(counts.begin(), counts.end(), new_counts.begin()) &&
      std::equal(symbols.begin(), symbols.end(), new_symbols.begin())) {
    return true;
  }
  assigned = false;
  std::copy(new_counts.begin(), new_counts.end(), counts.begin());
  std::copy(new_symbols.begin(), new_symbols.end(), symbols.begin());
  short_codes.fill(0);
  std::size_t index = 0;
  std::size_t code = 0;  // the next, in 16 bits
  for (unsigned length = 1; length <= 16; ++length) {
    const std::size_t width = std::size_t{1} << (16 - length);
    for (unsigned i = 0; i < counts[length - 1]; ++i, ++index, code += width) {
      if (index == symbols.size() || code + width > 1U << 16U) return false;
      if (length > kBits) continue;
      std::fill_n(short_codes.data() + (code >> (16 - kBits)), width >> (16 - kBits),
                  static_cast<std::uint16_t>(length << 8U | symbols[index]));
    }
    if (length == kBits) {
      short_count = index;
      first_long_code = code;
    }
  }
  for (unsigned bits = 0; is_ac && bits < pairs.size(); ++bits) pairs[bits] = pair_for(*this, bits);
  assigned = true;
  return true;
}

void HuffmanScan::start(const Plan& plan) {
  plan_ = plan;
  column_ = 0;
  units_read_ = filled_ = bit_ = 0;
  last_dc_ = {};
  at_marker_ = false;
}

bool HuffmanScan::read_unit(std::int16_t (*const* to)[64]) {
  if (plan_.restart_interval != 0 && units_read_ != 0 &&
      units_read_ % plan_.restart_interval == 0 && !restart()) {
    return false;
  }
  ++units_read_;
  if (!at_marker_ && bit_ / 8 + kMaxUnitBytes > filled_) fill_window();
  const bool is_wanted = column_ >= plan_.wanted_units.begin && column_ < plan_.wanted_units.end;
  if (++column_ == plan_.units_in_row) column_ = 0;
  return read_blocks_fastest({{plan_.blocks.data(), plan_.block_count},
                              window_.data(),
                              bit_,
                              last_dc_,
                              is_wanted ? to : nullptr}) &&
         bit_ <= 8 * filled_;
}

void HuffmanScan::fill_window() {
  filled_ -= bit_ / 8;
  std::memmove(window_.data(), window_.data() + bit_ / 8, filled_);
  bit_ %= 8;
  std::span<const std::uint8_t>& data = plan_.data;
  while (filled_ < kWindowBytes && !at_marker_) {
    const std::size_t most = std::min(data.size(), kWindowBytes - filled_);
    const auto* found = static_cast<const std::uint8_t*>(std::memchr(data.data(), 0xff, most));
    const std::size_t plain = found != nullptr ? found - data.data() : most;
    std::memcpy(window_.data() + filled_, data.data(), plain);
    filled_ += plain;
    data = data.subspan(plain);
    at_marker_ = data.size() < 2 || (found != nullptr && data[1] != 0);
    if (found == nullptr || at_marker_) continue;
    window_[filled_++] = 0xff;
    data = data.subspan(2);
  }
}

bool HuffmanScan::restart() {
  std::span<const std::uint8_t>& data = plan_.data;
  if (!at_marker_) fill_window();
  while (data.size() >= 2 && data[0] == 0xff && data[1] == 0xff) data = data.subspan(1);
  const std::size_t expected = 0xd0 + (units_read_ / plan_.restart_interval - 1) % 8;
  if (!at_marker_ || bit_ + 8 <= 8 * filled_ || data.size() < 2 || data[1] != expected)
    return false;
  data = data.subspan(2);
  filled_ = bit_ = 0;
  last_dc_ = {};
  at_marker_ = false;
  return true;
}

}  // namespace forebay::detail
