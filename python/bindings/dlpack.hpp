#pragma once

#include <nanobind/nanobind.h>

namespace forebay::python {

// `Export`, which lends Forebay's memory to a framework through DLPack, and `Room`, which is device
// memory to be filled and then exported.
void bind_dlpack(nanobind::module_& module);

}  // namespace forebay::python
