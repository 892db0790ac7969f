#pragma once

#include <nanobind/nanobind.h>

#include "pipeline/outlet.hpp"

namespace forebay::python {

namespace nb = nanobind;

// The outlet inside a Python `BatchWriter` or `WorkerClient`.
detail::Outlet& outlet_of(nb::handle outlet);

void bind_outlets(nb::module_& module);

}  // namespace forebay::python
