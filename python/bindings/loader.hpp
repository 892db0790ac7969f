#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

void bind_loader(nanobind::module_& module);

}  // namespace forebay::python
