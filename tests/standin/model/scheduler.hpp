// Streams: what is queued on them, what it waits for, and when it runs.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>

#include "standin/model/clock.hpp"

namespace standin {

struct Capture;

// A step cannot run while its gate is closed.
using Gate = std::uint64_t;
inline constexpr Gate kNoGate = 0;
inline constexpr Gate kUploadGate = 1;

struct Step {
  Clock after;
  Gate gate = kNoGate;
  std::function<void()> run;
};

struct Stream {
  enum class Kind { kLegacy, kBlocking, kNonBlocking };

  int device = 0;
  Kind kind = Kind::kBlocking;
  std::shared_ptr<Timeline> timeline;
  Clock clock;  // Everything that happens before the next step.
  std::deque<Step> queue;
  std::shared_ptr<Capture> capture;
  int polls = 0;
  bool destroyed = false;

  [[nodiscard]] std::uintptr_t handle() const { return timeline->stream; }
};

// Has no thread of its own: steps run inside the calls that need them. Never blocks.
class Scheduler {
 public:
  explicit Scheduler(int devices);

  // Handles are never reused, so a stale one is always recognised.
  Stream& create(int device, Stream::Kind kind);
  [[nodiscard]] Stream* find(std::uintptr_t handle);
  [[nodiscard]] Stream& legacy(int device);
  void destroy_all_on(int device);

  // What a step enqueued now would happen after, the legacy stream's implicit waits included.
  [[nodiscard]] Clock horizon(const Stream& stream);
  [[nodiscard]] Clock device_horizon(int device) const;

  // Afterwards `stream.clock` includes the new step.
  Mark enqueue(Stream& stream, std::function<void()> run, Gate gate = kNoGate);

  // Makes the stream's latest step take this long, in simulated time.
  static void spend(Stream& stream, double seconds);

  // Runs the steps in `clock` and no others. Returns false if a closed gate stopped some.
  bool advance(const Clock& clock);
  void advance_at_random(std::mt19937_64& random);
  void drain();

  // For a step that faults: it never finishes, and no other runs until abandon().
  void halt() { halted_ = true; }

  // Discards queued work, and counts everything so far as executed and observed.
  void abandon();

  Gate close_new_gate();
  void close(Gate gate) { closed_.insert(gate); }
  void open(Gate gate) { closed_.erase(gate); }
  void open_all() { closed_.clear(); }

 private:
  bool advance(const Mark& mark);
  bool run_next(Stream& stream);

  std::map<std::uintptr_t, Stream> streams_;  // Destroyed ones stay until their work is observed.
  std::vector<Stream*> legacy_;
  std::set<Gate> closed_;
  std::uintptr_t next_handle_ = 0x1000;
  Gate next_gate_ = kUploadGate + 1;
  bool halted_ = false;
};

}  // namespace standin
