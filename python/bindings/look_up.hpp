#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// found[i] = table[indices[i]], where negative indices count from the end. The table is a list, a
// tuple, a range, or a vector of int32 or int64; the others are dense vectors of int64. False if an
// index is out of range, or an item is not a plain integer. It runs no Python code.
bool look_up(nanobind::handle table, nanobind::handle indices, nanobind::handle found);

}  // namespace forebay::python
