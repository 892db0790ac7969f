#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// Searches among Python's objects, for heaps that a loop in Python would take seconds over.
void bind_referents(nanobind::module_& module);

}  // namespace forebay::python
