#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>

#include "device/gpu.hpp"
#include "trace/ledger.hpp"

namespace forebay::detail {

// Times loops, for the recordings that are running: each call to a pipeline, and the step after it.
//
// A host that runs ahead of its GPU may wait while that is busy. So where the loop has a stream,
// an event goes into it on either side of each call. What lies between the two is time in which
// the stream had nothing to do but wait for the batch. The host never waits for these events.
class StepMeter {
 public:
  static constexpr std::size_t kMaxUnread = 4096;  // calls; older ones get the host's times

  // Where the loop's work goes. With no GPU, the host's times stand for it.
  struct Place {
    Gpu* gpu = nullptr;
    Stream stream = nullptr;
  };

  // A call under way.
  struct Asking {
    trace::Subject subject = 0;
    trace::Subject reader = 0;  // the pipeline that makes the call, if no loop does
    Place place = {};
    trace::Time begin = 0;
    Event event = nullptr;
    std::uint64_t nvtx = 0;
  };

  // On the loop's thread. With a GPU they call the driver, and pass over its failures.
  [[nodiscard]] Asking begin(trace::Subject subject, Place place);
  void end(Asking asking, trace::Outcome outcome);

  // Records the steps that the device has finished. False if others are left.
  bool catch_up();

 private:
  // A call, and the events at its start, at its end, and at the start of the next.
  struct Timed {
    trace::Call call;
    Gpu* gpu = nullptr;
    std::array<Event, 3> events = {};
  };

  struct Loop {
    std::mutex mutex;
    std::deque<Timed> unread;
    Timed latest;  // its step is still running, if it has begun
    bool reads_usage = true;
    std::uint64_t short_steps = 0;  // in a row
    trace::Time device_time = 0;    // how far the device is known to have come
  };

  [[nodiscard]] Loop& loop_of(trace::Track track);
  static void end_step(Loop& loop, const Asking& next);
  static void read_events(Loop& loop);

  std::mutex mutex_;
  std::array<std::unique_ptr<Loop>, trace::kThreadTracks> loops_;
};

}  // namespace forebay::detail
