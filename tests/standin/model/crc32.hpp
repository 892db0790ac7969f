// The CRC-32 of zlib, eight bytes at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace standin {

// Entry [k][b] is the remainder of byte b followed by k zero bytes.
inline constexpr auto kCrcTables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) != 0 ? 0xEDB88320U : 0);
      table[byte] = crc;
    }
  }
  return tables;
}();

inline std::uint32_t crc32(const std::byte* data, std::size_t size) {
  std::uint32_t crc = ~0U;
  for (; size >= 8; data += 8, size -= 8) {
    const std::uint64_t carried = crc;
    crc = 0;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < 8; ++i) {
      crc ^= kCrcTables[7 - i][((carried >> (8 * i)) & 0xFFU) ^ std::to_integer<unsigned>(data[i])];
    }
  }
  for (; size > 0; ++data, --size) {
    crc = (crc >> 8U) ^ kCrcTables[0][(crc & 0xFFU) ^ std::to_integer<unsigned>(*data)];
  }
  return ~crc;
}

}  // namespace standin
