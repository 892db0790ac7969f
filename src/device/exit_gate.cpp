#include "device/exit_gate.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "core/wait.hpp"

namespace forebay::detail::exit_gate {
namespace {

constinit std::atomic<pid_t> process{0};
constinit std::atomic<bool> closed{false};
constinit std::atomic<unsigned> inside{0};

void close_and_wait() {
  if (process != getpid()) return;  // a forked child has none of the threads that were counted
  closed = true;
  const auto deadline = Clock::now() + kLongestWait;
  while (inside > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

void close_at_exit() {
  if (process.exchange(getpid()) == 0) std::atexit(close_and_wait);
}

bool enter() noexcept {
  ++inside;
  if (!closed) return true;
  leave();
  return false;
}

void leave() noexcept { --inside; }

}  // namespace forebay::detail::exit_gate
