#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "borrowed.hpp"
#include "pipeline/outlet.hpp"

namespace forebay::python {

namespace nb = nanobind;

// Stands in the lane for a Python exception, which native threads must not hold.
struct PythonFailure {
  detail::Ticket ticket;
};

// One Python thread's way into a lane.
class Producer {
 public:
  Producer(const std::shared_ptr<detail::Lane>& lane, bool waited_for)
      : lane_(*lane), outlet_(lane, waited_for) {}

  detail::Ticket claim();
  // `arrays` is a list, or a Stacker for all its columns. Big ones may be lent to `borrowed`.
  void put(nb::handle arrays, const nb::list& modes, Borrowed* borrowed);
  void fail();

  [[nodiscard]] bool needs_batch() const { return lane_.can_claim() || outlet_.ticket(); }
  [[nodiscard]] detail::LaneOutlet& lane_outlet() { return outlet_; }

 private:
  detail::Lane& lane_;
  detail::LaneOutlet outlet_;
  bool gpu_started_ = false;
};

// The outlet inside a Python `Producer` or `Link`.
detail::Outlet& outlet_of(nb::handle outlet);

void bind_outlets(nb::module_& module);

}  // namespace forebay::python
