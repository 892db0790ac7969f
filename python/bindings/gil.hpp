#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "core/wait.hpp"

namespace forebay::python {

// Lets go of the GIL until the scope's end: at once, or when the call turns out to be slow. Work
// that takes microseconds keeps it, since getting it back from a busy thread takes milliseconds.
//
// A daemon thread that comes back while the interpreter exits sleeps for good. Python would unwind
// it, and that aborts the process at the first destructor.
class WithoutGil final : detail::WaitHooks {
 public:
  static constexpr bool kWhenSlow = false;

  explicit WithoutGil(bool now = true);
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() override;

  // A wait for use in this scope. On the main thread, a signal handler's exception ends it.
  [[nodiscard]] detail::Wait wait(std::optional<double> timeout = std::nullopt);

  // For long work that does not wait: throws a signal handler's exception, on the main thread.
  void poll() {
    if (wants_checks()) check();
  }

 private:
  void slow_work_begins() override;
  [[nodiscard]] bool wants_checks() const override;
  void check() override;

  PyThreadState* state_ = nullptr;
};

// Tells which thread runs signal handlers, so that no other wakes up to look for them.
void set_main_thread(unsigned long identifier);

}  // namespace forebay::python
