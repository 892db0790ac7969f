#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "core/wait.hpp"

namespace forebay::detail {

// A thread that frees and unpins memory for others. The driver may make those calls wait for all
// work on the device, which neither a copying thread nor the user's can afford.
class Releaser {
 public:
  Releaser() = default;
  Releaser(const Releaser&) = delete;
  ~Releaser();  // runs what is left

  // Runs it after the earlier ones, and never waits. It must not throw.
  void post(std::function<void()> release) noexcept;

  [[nodiscard]] bool is_busy() const;
  void await_idle();

 private:
  void run();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> releases_;  // the first stays here while it runs
  bool stopping_ = false;
  std::thread thread_;  // from the first post on
};

}  // namespace forebay::detail
