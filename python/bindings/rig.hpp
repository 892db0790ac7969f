#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// What the doctor, the demo and the benchmarks ask of a GPU, with no framework in between.
void bind_rig(nanobind::module_& module);

}  // namespace forebay::python
