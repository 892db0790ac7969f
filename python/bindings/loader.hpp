#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "ops/rows.hpp"
#include "sources/keyed_sampler.hpp"

namespace forebay::python {

// What is inside a Python `KeyedSampler`, and a Python `Rows`.
const std::shared_ptr<const detail::KeyedSampler>& sampler_of(nanobind::handle sampler);
const std::shared_ptr<const detail::Rows>& rows_of(nanobind::handle rows);

// Reads a dense vector of int64, which must outlive the result.
detail::RowIds ids_of(nanobind::handle array);

void bind_loader(nanobind::module_& module);

}  // namespace forebay::python
