#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "core/wait.hpp"

namespace forebay::python {

// Lets go of the GIL for one scope, if `wanted`. Work that takes microseconds should keep it:
// getting it back from a busy thread takes milliseconds.
//
// A daemon thread that comes back while the interpreter exits sleeps for good. Python would unwind
// it, and that aborts the process at the first destructor.
class WithoutGil {
 public:
  explicit WithoutGil(bool wanted = true);
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

  // A wait for use in this scope. On the main thread, a signal handler's exception ends it.
  [[nodiscard]] detail::Wait wait(std::optional<double> timeout = std::nullopt) const;

 private:
  PyThreadState* state_ = nullptr;
};

// Tells which thread runs signal handlers, so that no other wakes up to look for them.
void set_main_thread(unsigned long identifier);

}  // namespace forebay::python
