#pragma once

#include <cstddef>
#include <functional>

#include "pipeline/runtime.hpp"

namespace forebay::detail {

using ReadPiece = std::function<void(std::size_t first, std::size_t count)>;

// Shares the reading of `count` rows among threads, in pieces of at most `most`, begun in order.
// `cold` ones, which are expected to wait for storage, go to many threads in smaller pieces.
// Returns whether any waited for a page. The first exception ends it, and is rethrown.
bool read_in_pieces(Runtime& runtime, std::size_t count, std::size_t most, bool cold,
                    const ReadPiece& read);

}  // namespace forebay::detail
