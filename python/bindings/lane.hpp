#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// Adds Counters and Lane, which _native.pyi describes.
void bind_lane(nanobind::module_& module);

}  // namespace forebay::python
