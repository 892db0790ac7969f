#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace forebay::detail {

// Helpers that join callers in their loops. They start when first needed and sleep when idle.
class ThreadPool {
 public:
  explicit ThreadPool(std::size_t helpers) : most_helpers_(helpers) {}
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool();

  // Runs task(0) to task(count - 1), which must not throw, and returns when all are done. The
  // caller works too, so the loop ends even if every helper is busy. Callable from any thread.
  // For tasks too small to be worth a thread each, `threads` is how many the loop is worth.
  void parallel_for(std::size_t count, const std::function<void(std::size_t)>& task,
                    std::size_t threads = SIZE_MAX);

 private:
  struct Loop;

  void hire(std::size_t wanted);
  void help();

  std::size_t most_helpers_;
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable helper_left_;
  std::vector<Loop*> loops_;  // those with tasks left, oldest first
  std::vector<std::thread> helpers_;
  bool stopping_ = false;
};

}  // namespace forebay::detail
