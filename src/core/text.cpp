#include "core/text.hpp"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <optional>

#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

std::optional<double> unit_in_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit.front());
  if (power == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000.0, power + 1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, power + 1);
  return std::nullopt;
}

}  // namespace

std::string format_size(std::size_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) return concat(bytes, " bytes");
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  while (value >= 1024) {
    value /= 1024;
    ++unit;
  }
  return concat(std::fixed, std::setprecision(1), value, " ", kUnits.at(unit));
}

std::string format_shape(const Shape& shape) {
  std::string text = "(";
  for (std::size_t i = 0; i < shape.size(); ++i) text += concat(i == 0 ? "" : ", ", shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

std::size_t parse_size(std::string_view operation, std::string_view text) {
  std::string plain;
  for (const unsigned char c : text) {
    if (std::isspace(c) == 0 && c != '_') plain += static_cast<char>(std::tolower(c));
  }
  double number = 0;
  const char* end = plain.data() + plain.size();
  const auto [rest, problem] = std::from_chars(plain.data(), end, number);
  const auto unit = unit_in_bytes({rest, end});
  if (problem == std::errc() && unit && number >= 0 && number * *unit < 0x1p63) {
    return static_cast<std::size_t>(std::llround(number * *unit));
  }
  throw InvalidArgument(operation, concat('"', text, "\" is not a size. Give a number of bytes, ",
                                          R"(or a string such as "512MB" or "2GiB".)"));
}

}  // namespace forebay::detail
