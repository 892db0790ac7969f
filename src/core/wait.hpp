#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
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

// A caller whose thread has other duties, such as an interpreter's lock and its signals.
class WaitHooks {
 public:
  virtual ~WaitHooks() = default;

  // The call is about to sleep, copy a lot or use the driver. May come again.
  virtual void slow_work_begins() = 0;

  // If so, check() runs every kCheckPeriod of a wait, with no lock held, and may throw to end it.
  [[nodiscard]] virtual bool wants_checks() const = 0;
  virtual void check() = 0;
};

// How one blocking call may end early: at a deadline, or because one of its hooks throws.
class Wait {
 public:
  static constexpr std::chrono::milliseconds kCheckPeriod{50};

  Wait() = default;

  explicit Wait(std::optional<Seconds> timeout, WaitHooks* hooks = nullptr) : hooks_(hooks) {
    constexpr Seconds kForever{1e9};  // longer ones would overflow the clock
    if (timeout && *timeout < kForever) {
      deadline_ = Clock::now() + std::chrono::ceil<Clock::duration>(std::max(*timeout, Seconds{}));
    }
  }

  [[nodiscard]] bool has_deadline() const { return deadline_ != Clock::time_point::max(); }

  // The same, with at least this much time left.
  [[nodiscard]] Wait with_grace(Clock::duration grace) const {
    Wait longer = *this;
    longer.deadline_ = std::max(deadline_, Clock::now() + grace);
    return longer;
  }

  void slow_work_begins() const {
    if (hooks_ != nullptr) hooks_->slow_work_begins();
  }

  // Sleeps until `ready()`, or returns false at the deadline. Holds the lock however it leaves.
  template <class Predicate>
  [[nodiscard]] bool until(std::condition_variable& changed, Lock& lock, Predicate ready) const {
    const bool checks = hooks_ != nullptr && hooks_->wants_checks();
    for (bool announced = hooks_ == nullptr; !ready();) {
      const auto now = Clock::now();
      if (now >= deadline_) return false;
      if (!std::exchange(announced, true)) {
        const Unlocked unlocked(lock);  // the thread that this lets run may want the lock next
        slow_work_begins();
        continue;
      }
      if (!checks && !has_deadline()) {
        changed.wait(lock);
        continue;
      }
      const auto wake = checks ? std::min(deadline_, now + kCheckPeriod) : deadline_;
      if (changed.wait_until(lock, wake, ready)) break;
      if (checks) {
        const Unlocked unlocked(lock);
        hooks_->check();
      }
    }
    return true;
  }

 private:
  Clock::time_point deadline_ = Clock::time_point::max();
  WaitHooks* hooks_ = nullptr;
};

}  // namespace forebay::detail
