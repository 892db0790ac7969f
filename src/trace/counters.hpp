#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "core/wait.hpp"
#include "forebay/stats.hpp"

namespace forebay::detail {

// Adds up intervals from any number of threads. A reading includes those still running, so a
// side that is stuck shows at once.
class Stopwatch {
 public:
  class Interval {
   public:
    explicit Interval(Stopwatch& watch) : watch_(watch) { watch_.change(+1); }
    Interval(const Interval&) = delete;
    ~Interval() { watch_.change(-1); }

   private:
    Stopwatch& watch_;
  };

  void add(Clock::duration elsewhere) {
    const Lock lock(mutex_);
    total_ += elsewhere;
  }

  [[nodiscard]] double seconds() const {
    const Lock lock(mutex_);
    return Seconds(total_ + running_ * (Clock::now() - since_)).count();
  }

 private:
  void change(int by) {
    const Lock lock(mutex_);
    const auto now = Clock::now();
    total_ += running_ * (now - since_);
    since_ = now;
    running_ += by;
  }

  mutable std::mutex mutex_;
  Clock::duration total_{};
  Clock::time_point since_;
  int running_ = 0;
};

// What a pipeline counts, over all the lanes that it opens. Stats explains the fields.
struct Counters {
  std::atomic<std::uint64_t> batches = 0;
  std::atomic<std::uint64_t> bytes = 0;
  std::atomic<std::uint64_t> pageable_bytes = 0;
  std::atomic<std::uint64_t> copied_bytes = 0;  // by producers, on the host; not in Stats
  Stopwatch consumer_wait;
  Stopwatch producer_wait;
  Stopwatch source;
  Stopwatch copy;
  Stopwatch elapsed;

  [[nodiscard]] Stats read() const {
    return {.batches = batches,
            .bytes = bytes,
            .pageable_bytes = pageable_bytes,
            .consumer_wait_s = consumer_wait.seconds(),
            .producer_wait_s = producer_wait.seconds(),
            .source_s = source.seconds(),
            .copy_s = copy.seconds(),
            .elapsed_s = elapsed.seconds()};
  }
};

}  // namespace forebay::detail
