#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// Adds Recording, StepMeter, Probe and TimedMethod, which _native.pyi describes.
void bind_profile(nanobind::module_& module);

}  // namespace forebay::python
