#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "pipeline/lane.hpp"

namespace forebay::python {

// Adds Counters and Lane, which _native.pyi describes.
// The lane inside a Python `Lane`.
const std::shared_ptr<detail::Lane>& lane_of(nanobind::handle lane);

void bind_lane(nanobind::module_& module);

}  // namespace forebay::python
