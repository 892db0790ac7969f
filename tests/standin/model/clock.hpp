// Vector clocks over streams.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace standin {

// How far one stream has got, in steps: observed <= executed <= enqueued.
//
// `executed` depends on the schedule, so no verdict on ordering may use it. `observed` is what a
// query or a synchronisation has told the host. The stand-in cannot see how threads signal each
// other, so it takes what one thread has observed as known to all.
struct Timeline {
  std::uintptr_t stream = 0;
  std::string name;
  std::uint64_t enqueued = 0;
  std::uint64_t executed = 0;
  std::uint64_t observed = 0;
};

// One step of a stream, and with it all earlier ones.
struct Mark {
  std::shared_ptr<Timeline> timeline;
  std::uint64_t tick = 0;

  bool operator==(const Mark&) const = default;
  [[nodiscard]] bool executed() const { return tick <= timeline->executed; }
  [[nodiscard]] bool observed() const { return tick <= timeline->observed; }
};

// The steps that happen before some point: at most one mark for each stream. Observed steps happen
// before everything still to come, so they are left out, which keeps clocks small.
class Clock {
 public:
  void join(const Mark& mark) {
    std::erase_if(marks_, [&](const Mark& held) {
      return held.observed() || (held.timeline == mark.timeline && held.tick < mark.tick);
    });
    if (!covers(mark)) marks_.push_back(mark);
  }

  void join(const Clock& other) {
    if (&other == this) return;
    for (const Mark& mark : other.marks_) join(mark);
    time = std::max(time, other.time);
  }

  [[nodiscard]] bool covers(const Mark& mark) const {
    return mark.observed() || std::ranges::any_of(marks_, [&](const Mark& held) {
             return held.timeline == mark.timeline && held.tick >= mark.tick;
           });
  }

  [[nodiscard]] bool executed() const { return std::ranges::all_of(marks_, &Mark::executed); }
  [[nodiscard]] bool observed() const { return std::ranges::all_of(marks_, &Mark::observed); }
  [[nodiscard]] const std::vector<Mark>& marks() const { return marks_; }

  // Notes that the host has seen all of this complete.
  void observe() const {
    for (const Mark& mark : marks_) {
      mark.timeline->observed = std::max(mark.timeline->observed, mark.tick);
    }
  }

  // The simulated moment at which all of this is done. It has no bearing on when steps run.
  std::chrono::steady_clock::time_point time;

 private:
  std::vector<Mark> marks_;
};

}  // namespace standin
