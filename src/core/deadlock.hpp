#pragma once

#include <cstddef>

#include "core/wait.hpp"

namespace forebay::detail {

struct DeadlockOptions {
  Seconds timeout;
  int exit_status;

  // Where an interpreter keeps its lock. A thread that wants it wakes often, only to wait again.
  const void* interpreter = nullptr;
  std::size_t interpreter_bytes = 0;
};

// Starts a thread that ends the process once, for `timeout`, each of its other threads has been
// waiting with no time limit for something that only another of them could do. A thread that
// sleeps, reads, computes or waits on another process may yet wake the rest, so is no deadlock.
void exit_on_deadlock(const DeadlockOptions& options);

}  // namespace forebay::detail
