// What a gather must give, worked out one element at a time.
#pragma once

#include <algorithm>
#include <random>

#include "ops/rows.hpp"
#include "support.hpp"

namespace forebay::detail {

using Ids = std::vector<std::int64_t>;

inline Ids random_ids(std::mt19937_64& random, std::size_t count, std::int64_t rows) {
  Ids ids(count);
  for (std::size_t i = 0; i < count; ++i) {
    const bool runs_on = i > 0 && random() % 3 == 0;
    ids[i] = (runs_on ? ids[i - 1] + 1 : static_cast<std::int64_t>(random() >> 1U)) % rows;
  }
  return ids;
}

// The view must have strides.
inline Bytes naive_rows(const ArrayView& view, const Ids& ids) {
  const auto item = static_cast<std::ptrdiff_t>(view.dtype.bytes);
  const std::ptrdiff_t unit = view.dtype.kind == DType::Kind::kComplex ? item / 2 : item;
  std::int64_t elements = 1;
  for (std::size_t axis = 1; axis < view.shape.size(); ++axis) elements *= view.shape[axis];
  Bytes out;
  for (const std::int64_t id : ids) {
    for (std::int64_t element = 0; element < elements; ++element) {
      const auto* from = static_cast<const std::byte*>(view.data) + id * view.strides[0];
      std::int64_t rest = element;
      for (std::size_t axis = view.shape.size(); axis-- > 1; rest /= view.shape[axis]) {
        from += rest % view.shape[axis] * view.strides[axis];
      }
      out.insert(out.end(), from, from + item);
      for (auto at = out.end() - item; view.byte_swapped && at != out.end(); at += unit) {
        std::reverse(at, at + unit);
      }
    }
  }
  return out;
}

// Also fails the test if anything beside the rows is written.
inline Bytes read_rows(const Rows& rows, const Ids& ids, std::size_t total = 0) {
  constexpr std::ptrdiff_t kMargin = 67;
  constexpr std::byte kMark{0xA5};
  Bytes out(ids.size() * rows.row_bytes() + 2 * kMargin, kMark);
  rows.read(ids, out.data() + kMargin, total);
  EXPECT_EQ(std::count(out.begin(), out.begin() + kMargin, kMark), kMargin);
  EXPECT_EQ(std::count(out.end() - kMargin, out.end(), kMark), kMargin);
  return {out.begin() + kMargin, out.end() - kMargin};
}

}  // namespace forebay::detail
