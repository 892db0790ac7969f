#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "trace/span.hpp"

namespace forebay::detail::trace {

enum class Outcome : std::uint8_t {
  kBatch,
  kOpened,  // an epoch
  kEnded,   // likewise
  kFailed,
};

// One call of a loop to a pipeline, and what its thread did from then until the next, to any.
struct Call {
  Subject subject = 0;
  Track track = 0;
  Outcome outcome = Outcome::kBatch;
  Time begin = 0;
  Time host_wait = 0;
  Time host_busy = 0;
  Time lost = host_wait;  // these two are the device's, where it has been timed
  Time busy = host_busy;
  bool on_device = false;
  Usage usage = {};  // while it was busy
};

// One thread's steps on one pipeline, in constant memory however many there are.
//
// Start-up lasts until the loop asks for an epoch's second batch, so it includes a look at the
// first batch, and the first step's compiling. What an epoch's end and the next one's start take
// goes to the step that follows them.
struct Ledger {
  static constexpr std::size_t kMaxBins = 1024;
  static constexpr std::int64_t kMaxStartupBatches = 3;  // for a loop that keeps starting over

  struct Bin {
    std::int64_t steps = 0;
    Time lost = 0;
    Time busy = 0;
    Time worst = 0;  // the most that one of its steps lost
  };

  struct Sums {
    Time lost = 0;
    Time busy = 0;
    Time host_wait = 0;
    Time host_busy = 0;
  };

  void add(const Call& call);

  Time startup = 0;
  Time startup_wait = 0;
  std::int64_t startup_batches = 0;

  // The steady state
  Sums sums;
  Usage usage;
  std::int64_t steps = 0;
  std::int64_t device_steps = 0;
  std::int64_t late_steps = 0;  // those that lost over a tenth of their time
  std::int64_t epoch_starts = 0;
  Time lost_at_starts = 0;
  std::vector<Bin> bins;  // of equally many steps, but for the last

 private:
  void bin(Time lost, Time busy);

  Sums carried_;
  std::int64_t steps_per_bin_ = 1;
  bool at_start_ = true;
  bool steady_ = false;
};

}  // namespace forebay::detail::trace
