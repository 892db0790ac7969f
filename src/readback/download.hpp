#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "core/fork.hpp"
#include "core/wait.hpp"
#include "memory/block_pool.hpp"

namespace forebay::detail {

// The host's side of one readback: where its leaves land, and whether they have. One thread fills
// it; any may wait for it.
class Download {
 public:
  struct Place {
    std::byte* data = nullptr;  // null when empty
    std::size_t bytes = 0;
    Lease block = nullptr;  // only a big leaf has one, and it is never pinned
  };

  // A forked child leaks it, since the parent's threads may have been waiting on it.
  [[nodiscard]] static std::shared_ptr<Download> create(std::span<const std::size_t> sizes);

  // For the thread that fills it. Small leaves share a piece of the heap that just holds them.
  [[nodiscard]] std::span<const Place> allocate(std::string_view operation, BlockPool& blocks);
  void finish(std::exception_ptr error);

  [[nodiscard]] bool done() const { return done_; }

  // False if the wait ran out. Throws Error in a forked child, where it would never end.
  [[nodiscard]] bool await(std::string_view operation, const Wait& wait);

  // Only when done. Throws what stopped the transfer.
  [[nodiscard]] std::span<const Place> places() const;

 private:
  const ForkGuard fork_guard_;
  std::vector<Place> places_;
  std::unique_ptr<std::byte[]> small_;
  std::exception_ptr error_;
  std::atomic<bool> done_ = false;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace forebay::detail
