#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// Adds ImageSet and ImageGatherer, which _native.pyi describes.
void bind_images(nanobind::module_& module);

}  // namespace forebay::python
