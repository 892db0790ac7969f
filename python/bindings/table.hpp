#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// Adds Table and check_ids, which _native.pyi describes.
void bind_table(nanobind::module_& module);

}  // namespace forebay::python
