#include "core/fork.hpp"

#include <pthread.h>

#include <atomic>

#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

// Cheaper than getpid(), and right even when a descendant is given the same id.
constinit std::atomic<unsigned> fork_count{0};

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { fork_count.fetch_add(1, std::memory_order_relaxed); });
}

}  // namespace

ForkGuard::ForkGuard() : forks_(fork_count.load(std::memory_order_relaxed)) {}

bool ForkGuard::inherited() const noexcept {
  return forks_ != fork_count.load(std::memory_order_relaxed);
}

void ForkGuard::check(std::string_view operation) const {
  if (inherited()) {
    throw Error(operation,
                "this pipeline belongs to the parent process and cannot be used after a fork. "
                "Make a new one in the child.");
  }
}

}  // namespace forebay::detail
