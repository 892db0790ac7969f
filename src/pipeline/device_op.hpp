#pragma once

#include <cstddef>

#include "device/gpu.hpp"

namespace forebay::detail {

// A kernel that makes a leaf's delivered form, row by row, from its stored form: whatever was
// uploaded to the slot for it. It owns all else that the kernel reads, so whoever enqueues it
// holds it until an event behind it has passed.
class DeviceOp {
 public:
  virtual ~DeviceOp() = default;

  // Of the delivered form, which is dense. Neither is zero.
  [[nodiscard]] virtual std::size_t rows() const = 0;
  [[nodiscard]] virtual std::size_t row_bytes() const = 0;

  // Enqueues the making of rows [first, first + count). `to` is where row 0 goes.
  virtual void enqueue(Gpu& gpu, Stream stream, DeviceAddress slot, DeviceAddress to,
                       std::size_t first, std::size_t count) const = 0;
};

}  // namespace forebay::detail
