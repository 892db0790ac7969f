#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

#include "forebay/array.hpp"
#include "memory/block_pool.hpp"

namespace forebay::python {

namespace nb = nanobind;

// Reads a NumPy array, or the tuple (owner, address, shape, strides in items, item size). The view
// is valid while the object lives. A nonzero `swap_unit` is the size of its byte-swapped numbers.
ArrayView view_of(nb::handle array, std::size_t swap_unit);

// What the copy needs to know of a dtype.
DType opaque_dtype(std::size_t item, std::size_t swap_unit);

// The bytes of a NumPy scalar, valid while it lives.
const void* scalar_data(nb::handle scalar);

// Where to write: in a row-major NumPy array, at an integer address, or nowhere for None.
void* destination_of(nb::handle target);

// Part of a block, as a writable Python buffer that holds the lease.
struct Memory {
  detail::Lease block;
  std::byte* data;
  std::size_t bytes;
  bool read_only = false;
};

void bind_memory(nb::module_& module);

}  // namespace forebay::python
