#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "forebay/array.hpp"
#include "ops/kernels.hpp"

namespace forebay::detail {

using RowIds = std::span<const std::int64_t>;

// An array that is read by rows: its slices along the first axis. Any number of threads may read.
class Rows {
 public:
  Rows(std::string_view operation, DType dtype, Shape shape);
  virtual ~Rows() = default;

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::size_t row_bytes() const { return row_bytes_; }

  // Writes the rows side by side, row-major and in native byte order. The ids must be in range.
  // `total` is the size of the whole that this is a part of.
  virtual void read(RowIds ids, std::byte* to, std::size_t total) const = 0;

  [[nodiscard]] virtual bool bypasses_cache() const { return false; }  // every read waits

 private:
  DType dtype_;
  Shape shape_;
  std::size_t row_bytes_;
};

// Rows of memory that outlives this, with any strides.
class MemoryRows final : public Rows {
 public:
  MemoryRows(std::string_view operation, const ArrayView& array,
             const Kernels& kernels = best_kernels());

  void read(RowIds ids, std::byte* to, std::size_t total) const override;

 private:
  const Kernels& kernels_;
  ArrayView first_row_;
  std::ptrdiff_t step_;
  bool dense_;
};

}  // namespace forebay::detail
