#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// What `forebay doctor` and the GPU benchmarks ask of a GPU, with no framework in between.
void bind_rig(nanobind::module_& module);

}  // namespace forebay::python
