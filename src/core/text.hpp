#pragma once

#include <cstddef>
#include <sstream>
#include <string>
#include <string_view>

#include "forebay/array.hpp"

namespace forebay::detail {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

std::string format_size(std::size_t bytes);    // "1.5 GiB"
std::string format_shape(const Shape& shape);  // "(64, 3)"

// Reads "4096", "1.5GiB" or "200 MB". Throws InvalidArgument in the name of `operation`.
std::size_t parse_size(std::string_view operation, std::string_view text);

}  // namespace forebay::detail
