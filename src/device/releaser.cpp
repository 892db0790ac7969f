#include "device/releaser.hpp"

#include <exception>
#include <utility>

#include "core/system.hpp"

namespace forebay::detail {

Releaser::~Releaser() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Releaser::post(std::function<void()> release) noexcept {
  try {
    const Lock lock(mutex_);
    if (!thread_.joinable()) thread_ = start_thread("forebay-release", [this] { run(); });
    releases_.push_back(std::move(release));
    changed_.notify_all();
  } catch (const std::exception&) {  // no thread or no memory: waiting is better than leaking
    release();                       // NOLINT(bugprone-use-after-move): a failed push leaves it
  }
}

bool Releaser::is_busy() const {
  const Lock lock(mutex_);
  return !releases_.empty();
}

void Releaser::await_idle() {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return releases_.empty(); });
}

void Releaser::run() {
  for (Lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return stopping_ || !releases_.empty(); });
    if (releases_.empty()) return;
    const auto& release = releases_.front();
    {
      const Unlocked unlocked(lock);
      release();
    }
    releases_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace forebay::detail
