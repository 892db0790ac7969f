#pragma once

#include <cstddef>
#include <optional>

#include "core/thread_pool.hpp"
#include "forebay/array.hpp"

namespace forebay::detail {

// Converts `count` 64-bit numbers of one kind to 32 bits, for a framework that holds no wider ones.
// Floats are rounded. Returns the position of the first integer that does not fit, if there is one;
// `to` is then not to be used. With a null `to`, it only checks. No pointer needs any alignment.
[[nodiscard]] std::optional<std::size_t> narrow(DType::Kind kind, const std::byte* from,
                                                std::byte* to, std::size_t count,
                                                ThreadPool& threads);

}  // namespace forebay::detail
