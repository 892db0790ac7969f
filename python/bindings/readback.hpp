#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// Adds Download, Downloads and snapshot, which _native.pyi describes.
void bind_readback(nanobind::module_& module);

}  // namespace forebay::python
