#include "standin/model/scheduler.hpp"

#include <utility>

#include "standin/model/error.hpp"

namespace standin {
namespace {

// A longer queue runs its oldest steps, so a stream that nobody waits for stays small.
constexpr std::size_t kQueueDepth = 4096;

}  // namespace

Scheduler::Scheduler(int devices) {
  for (int device = 0; device < devices; ++device) {
    legacy_.push_back(&create(device, Stream::Kind::kLegacy));
  }
}

Stream& Scheduler::create(int device, Stream::Kind kind) {
  std::erase_if(streams_, [](const auto& entry) {
    return entry.second.destroyed && entry.second.clock.observed();
  });

  const std::uintptr_t handle = next_handle_ += 0x10;
  Stream& stream = streams_[handle];
  stream.device = device;
  stream.kind = kind;
  stream.timeline = std::make_shared<Timeline>();
  stream.timeline->stream = handle;
  stream.timeline->name = kind == Stream::Kind::kLegacy
                              ? concat("the legacy stream of device ", device)
                              : concat("stream ", reinterpret_cast<void*>(handle));
  return stream;
}

Stream* Scheduler::find(std::uintptr_t handle) {
  const auto entry = streams_.find(handle);
  return entry == streams_.end() || entry->second.destroyed ? nullptr : &entry->second;
}

Stream& Scheduler::legacy(int device) { return *legacy_.at(device); }

void Scheduler::destroy_all_on(int device) {
  for (auto& [handle, stream] : streams_) {
    if (stream.device == device && stream.kind != Stream::Kind::kLegacy) stream.destroyed = true;
  }
}

Clock Scheduler::horizon(const Stream& stream) {
  Clock clock = stream.clock;
  if (stream.kind == Stream::Kind::kBlocking) {
    clock.join(legacy(stream.device).clock);
  } else if (stream.kind == Stream::Kind::kLegacy) {
    for (const auto& [handle, other] : streams_) {
      if (other.device == stream.device && other.kind == Stream::Kind::kBlocking) {
        clock.join(other.clock);
      }
    }
  }
  return clock;
}

Clock Scheduler::device_horizon(int device) const {
  Clock clock;
  for (const auto& [handle, stream] : streams_) {
    if (stream.device == device) clock.join(stream.clock);
  }
  return clock;
}

Mark Scheduler::enqueue(Stream& stream, std::function<void()> run, Gate gate) {
  while (stream.queue.size() >= kQueueDepth && run_next(stream)) {
  }
  stream.clock = horizon(stream);
  stream.queue.push_back({.after = stream.clock, .gate = gate, .run = std::move(run)});
  Mark mark{stream.timeline, ++stream.timeline->enqueued};
  stream.clock.join(mark);
  stream.clock.time = std::max(stream.clock.time, std::chrono::steady_clock::now());
  return mark;
}

void Scheduler::spend(Stream& stream, double seconds) {
  stream.clock.time += std::chrono::round<std::chrono::steady_clock::duration>(
      std::chrono::duration<double>(seconds));
}

bool Scheduler::advance(const Clock& clock) {
  bool reached = true;
  for (const Mark& mark : clock.marks()) reached = advance(mark) && reached;
  return reached;
}

bool Scheduler::advance(const Mark& mark) {
  while (!mark.executed()) {
    if (!run_next(streams_.at(mark.timeline->stream))) return false;
  }
  return true;
}

// A step waits only for steps enqueued before it, so the recursion enters each stream once at most.
bool Scheduler::run_next(Stream& stream) {
  const Step& step = stream.queue.front();
  if (!advance(step.after) || halted_ || closed_.contains(step.gate)) return false;
  if (step.run) step.run();
  if (halted_) return false;
  stream.queue.pop_front();
  ++stream.timeline->executed;
  return true;
}

void Scheduler::advance_at_random(std::mt19937_64& random) {
  // Under one step a call on average, so that backlogs both build up and clear.
  while (random() % 5 < 2) {
    std::vector<Stream*> busy;
    for (auto& [handle, stream] : streams_) {
      if (!stream.queue.empty()) busy.push_back(&stream);
    }
    if (busy.empty()) return;
    run_next(*busy[random() % busy.size()]);
  }
}

void Scheduler::drain() {
  for (const auto& [handle, stream] : streams_) advance(stream.clock);
}

void Scheduler::abandon() {
  halted_ = false;
  for (auto& [handle, stream] : streams_) {
    stream.queue.clear();
    stream.polls = 0;
    stream.clock.time = {};
    stream.timeline->observed = stream.timeline->executed = stream.timeline->enqueued;
  }
}

Gate Scheduler::close_new_gate() {
  close(next_gate_);
  return next_gate_++;
}

}  // namespace standin
