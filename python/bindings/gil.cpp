#include "gil.hpp"

#include <unistd.h>

#include <atomic>

namespace forebay::python {
namespace {

constinit std::atomic<unsigned long> main_thread{0};

// Not inlined into a destructor, whose noexcept would end the unwinding with an abort.
[[gnu::noinline]] void take_gil(PyThreadState* state) {
  struct SleepIfUnwound {
    bool unwound = true;
    ~SleepIfUnwound() {
      while (unwound) pause();  // NOLINT(bugprone-infinite-loop)
    }
  } guard;
  PyEval_RestoreThread(state);
  guard.unwound = false;
}

}  // namespace

WithoutGil::WithoutGil(bool now) : state_(now ? PyEval_SaveThread() : nullptr) {}

WithoutGil::~WithoutGil() {
  if (state_ != nullptr) take_gil(state_);
}

detail::Wait WithoutGil::wait(std::optional<double> timeout) {
  return detail::Wait(timeout ? std::optional(detail::Seconds(*timeout)) : std::nullopt, this);
}

void WithoutGil::slow_work_begins() {
  if (state_ == nullptr) state_ = PyEval_SaveThread();
}

bool WithoutGil::wants_checks() const { return PyThread_get_thread_ident() == main_thread; }

void WithoutGil::check() {
  take_gil(state_);
  struct Release {
    ~Release() { PyEval_SaveThread(); }
  } const release;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

void set_main_thread(unsigned long identifier) { main_thread = identifier; }

}  // namespace forebay::python
