#include "core/thread_pool.hpp"

#include <algorithm>
#include <atomic>
#include <system_error>

#include "core/system.hpp"
#include "core/wait.hpp"

namespace forebay::detail {

struct ThreadPool::Loop {
  const std::function<void(std::size_t)>& task;
  std::size_t count;
  std::atomic<std::size_t> next = 0;
  std::size_t helpers = 0;  // guarded by the pool's mutex

  void run() noexcept {
    for (std::size_t i = 0; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i);
  }
};

ThreadPool::~ThreadPool() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::parallel_for(std::size_t count, const std::function<void(std::size_t)>& task,
                              std::size_t threads) {
  Loop loop{task, count};
  threads = std::min(threads, count);
  if (threads <= 1) return loop.run();
  Lock lock(mutex_);
  hire(threads - 1);
  loops_.push_back(&loop);
  const std::size_t wanted = std::min(threads - 1, helpers_.size());
  {
    const Unlocked unlocked(lock);
    for (std::size_t i = 0; i < wanted; ++i) work_arrived_.notify_one();
    loop.run();
  }
  std::erase(loops_, &loop);
  helper_left_.wait(lock, [&] { return loop.helpers == 0; });
}

void ThreadPool::hire(std::size_t wanted) {
  try {
    while (helpers_.size() < std::min(wanted, most_helpers_)) {
      helpers_.reserve(most_helpers_);
      helpers_.push_back(start_thread("forebay-copy", [this] { help(); }));
    }
  } catch (const std::system_error&) {
    most_helpers_ = helpers_.size();  // at the process's thread limit: work with those there are
  }
}

void ThreadPool::help() {
  Lock lock(mutex_);
  for (;;) {
    work_arrived_.wait(lock, [&] { return stopping_ || !loops_.empty(); });
    if (stopping_) return;
    Loop* loop = loops_.front();
    ++loop->helpers;
    {
      const Unlocked unlocked(lock);
      loop->run();
    }
    std::erase(loops_, loop);
    if (--loop->helpers == 0) helper_left_.notify_all();
  }
}

}  // namespace forebay::detail
