#pragma once

#include <nanobind/nanobind.h>

#include "pipeline/batch_writer.hpp"

namespace forebay::python {

namespace nb = nanobind;

// The writer inside a Python `BatchWriter` or `WorkerClient`.
detail::BatchWriter& writer_of(nb::handle writer);

void bind_writers(nb::module_& module);

}  // namespace forebay::python
