#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

namespace forebay::detail {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Lock = std::unique_lock<std::mutex>;

// Lets go of a held lock for one scope.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

// How one blocking call may end early: at a deadline, or because `interrupt` throws.
class Wait {
 public:
  static constexpr std::chrono::milliseconds kInterruptPeriod{50};

  Wait() = default;

  // `interrupt` runs every kInterruptPeriod on the waiting thread, with no lock held.
  explicit Wait(std::optional<Seconds> timeout, std::function<void()> interrupt = {})
      : interrupt_(std::move(interrupt)) {
    constexpr Seconds kForever{1e9};  // longer ones would overflow the clock
    if (timeout && *timeout < kForever) {
      deadline_ = Clock::now() + std::chrono::ceil<Clock::duration>(std::max(*timeout, Seconds{}));
    }
  }

  // Sleeps until `ready()`, or returns false at the deadline. Holds the lock however it leaves.
  template <class Predicate>
  [[nodiscard]] bool until(std::condition_variable& changed, Lock& lock, Predicate ready) const {
    if (!interrupt_ && deadline_ == Clock::time_point::max()) {
      changed.wait(lock, ready);
      return true;
    }
    while (!ready()) {
      const auto now = Clock::now();
      if (now >= deadline_) return false;
      const auto wake = interrupt_ ? std::min(deadline_, now + kInterruptPeriod) : deadline_;
      if (changed.wait_until(lock, wake, ready)) break;
      if (interrupt_) {
        const Unlocked unlocked(lock);
        interrupt_();
      }
    }
    return true;
  }

 private:
  Clock::time_point deadline_ = Clock::time_point::max();
  std::function<void()> interrupt_;
};

}  // namespace forebay::detail
