#pragma once

#include <algorithm>
#include <chrono>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "core/layout.hpp"
#include "core/wait.hpp"

namespace forebay::detail {

// Idle memory that no open pipeline is likely to want goes back after this long: long enough to
// last from one epoch to the next.
inline constexpr std::chrono::seconds kIdleLifetime{2};

// The size to allocate for a request: whole pages, and up to 1/64 more so that nearly equal
// requests share buffers.
constexpr std::size_t buffer_size_for(std::size_t bytes) {
  constexpr std::size_t kSmallest = std::size_t{64} << 10U;
  std::size_t step = 4096;
  while (step * 128 <= bytes) step *= 2;
  return std::max(kSmallest, round_up(bytes, step));
}

// Whether a buffer holds `size` bytes without wasting more than half of itself.
constexpr bool suits(std::size_t buffer, std::size_t size) {
  return buffer >= size && buffer / 2 <= size;
}

// How much idle memory to keep for pipelines that can have `demand` bytes in use at once. Ragged
// batches need buffers in several sizes, which together come to about twice the largest.
constexpr std::size_t worth_keeping(std::size_t demand) { return 2 * demand; }

// The largest demand of the last kIdleLifetime. Between two epochs it falls to nothing for a
// moment, and buffers that slow steps had left idle must outlast that.
class RecentDemand {
 public:
  std::size_t including(std::size_t demand) {
    const auto now = Clock::now();
    if (demand >= bytes_ || now - seen_ >= kIdleLifetime) {
      bytes_ = demand;
      seen_ = now;
    }
    return bytes_;
  }

 private:
  std::size_t bytes_ = 0;
  Clock::time_point seen_;
};

// Whom a buffer is kept for, if it is of no use to others. Zero is anybody.
using WorkerId = std::uint64_t;

// Idle buffers, found by worker and size, and given up by age. The owner does the locking.
template <class Buffer>
class FreeList {
 public:
  void put(Buffer buffer, std::size_t size, WorkerId worker_id = 0) {
    by_age_.push_back({std::move(buffer), Clock::now(), {}});
    by_age_.back().index = by_size_.emplace(Key{worker_id, size}, std::prev(by_age_.end()));
    bytes_ += size;
  }

  // The smallest buffer that suits and is `wanted`. Among equals it is the newest, which may still
  // be in the cache.
  template <class Predicate>
  std::optional<Buffer> take(std::size_t size, Predicate wanted, WorkerId worker_id = 0) {
    for (auto fit = by_size_.lower_bound({worker_id, size});
         is_for(worker_id, fit) && suits(fit->first.size, size);) {
      const auto larger = by_size_.upper_bound(fit->first);
      for (auto equal = larger; equal != fit;) {
        if (wanted((--equal)->second->buffer)) return remove(equal->second);
      }
      fit = larger;
    }
    return std::nullopt;
  }

  std::optional<Buffer> take(std::size_t size) {
    return take(size, [](const Buffer&) { return true; });
  }

  // Moves buffers idle for `age` into `out`, oldest first, until at most `keep` bytes are left.
  void shed(std::size_t keep, Clock::duration age, std::vector<Buffer>& out) {
    const auto cutoff = Clock::now() - age;
    while (bytes_ > keep && by_age_.front().since <= cutoff) out.push_back(remove(by_age_.begin()));
  }

  void shed_all_for(WorkerId worker_id, std::vector<Buffer>& out) {
    for (auto next = by_size_.lower_bound({worker_id, 0}); is_for(worker_id, next);) {
      out.push_back(remove((next++)->second));
    }
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  struct Key {
    WorkerId worker_id;
    std::size_t size;
    auto operator<=>(const Key&) const = default;
  };
  struct Entry;
  using Place = typename std::list<Entry>::iterator;
  using Index = std::multimap<Key, Place>;
  struct Entry {
    Buffer buffer;
    Clock::time_point since;
    typename Index::iterator index;
  };

  [[nodiscard]] bool is_for(WorkerId worker_id, typename Index::const_iterator index) const {
    return index != by_size_.end() && index->first.worker_id == worker_id;
  }

  Buffer remove(Place place) {
    Buffer buffer = std::move(place->buffer);
    bytes_ -= place->index->first.size;
    by_size_.erase(place->index);
    by_age_.erase(place);
    return buffer;
  }

  std::list<Entry> by_age_;
  Index by_size_;
  std::size_t bytes_ = 0;
};

}  // namespace forebay::detail
