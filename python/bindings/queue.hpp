#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// Adds Queue, Claim and Filling, which _native.pyi describes.
void bind_queue(nanobind::module_& module);

}  // namespace forebay::python
