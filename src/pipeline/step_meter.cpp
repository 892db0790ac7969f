#include "pipeline/step_meter.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "forebay/error.hpp"
#include "trace/recording.hpp"

namespace forebay::detail {
namespace {

// Of two pipelines in one loop, the first has an empty step, so one short step says little.
constexpr std::uint64_t kShortStepsRead = 8;

// Null if it cannot be had. A failed GPU is for the pipeline or the framework to report.
Event mark_time(const StepMeter::Place& place) {
  if (place.gpu == nullptr) return nullptr;
  try {
    const Gpu::Scope scope(*place.gpu);
    return place.gpu->is_capturing(place.stream) ? nullptr : place.gpu->record_timed(place.stream);
  } catch (const DeviceError&) {
    return nullptr;
  }
}

trace::Time time_between(Gpu& gpu, const Event& start, const Event& end) {
  return std::max<trace::Time>(0, std::llround(gpu.elapsed(start, end) * 1e9));
}

}  // namespace

StepMeter::Loop& StepMeter::loop_of(trace::Track track) {
  const Lock lock(mutex_);
  if (!loops_[track]) loops_[track] = std::make_unique<Loop>();
  return *loops_[track];
}

StepMeter::Asking StepMeter::begin(trace::Subject subject, Place place) {
  Asking asking{.subject = subject, .reader = trace::serving(), .begin = trace::now()};
  if (asking.reader == 0) {
    asking.place = place;
    asking.event = mark_time(place);
    Loop& loop = loop_of(trace::this_track());
    const Lock lock(loop.mutex);
    if (loop.latest.call.begin != 0) end_step(loop, asking);
  }
  asking.nvtx = trace::begin_nvtx(asking.reader == 0 ? trace::Kind::kNext : trace::Kind::kInner);
  trace::serving() = subject;
  return asking;
}

void StepMeter::end(Asking asking, trace::Outcome outcome) {
  trace::serving() = asking.reader;
  trace::end_nvtx(asking.nvtx);
  if (!trace::is_on()) return;  // as in a child that the call has forked
  Event event = mark_time(asking.place);
  trace::Span span{asking.begin, trace::now(), 0, asking.subject, trace::this_track()};
  if (asking.reader != 0) {
    span.kind = trace::Kind::kInner;
    trace::record(span);
    if (asking.reader != asking.subject) trace::record_reader(asking.subject, asking.reader);
    return;
  }
  span.kind = outcome == trace::Outcome::kBatch ? trace::Kind::kNext : trace::Kind::kBoundary;
  trace::record(span);

  Loop& loop = loop_of(span.track);
  const Lock lock(loop.mutex);
  loop.latest = {.call = {span.subject, span.track, outcome, span.begin, span.end - span.begin},
                 .gpu = asking.event && event ? asking.place.gpu : nullptr,
                 .events = {std::move(asking.event), std::move(event)}};
  if (loop.reads_usage) loop.latest.call.usage = trace::Usage::read();
}

void StepMeter::end_step(Loop& loop, const Asking& next) {
  Timed timed = std::exchange(loop.latest, {});
  trace::Call& call = timed.call;
  const trace::Time got = call.begin + call.host_wait;
  call.busy = call.host_busy = next.begin - got;
  if (loop.reads_usage) call.usage = trace::Usage::read() - call.usage;
  if (call.outcome == trace::Outcome::kBatch) {
    loop.short_steps = call.busy < trace::Usage::kWorthReading ? loop.short_steps + 1 : 0;
    loop.reads_usage = loop.short_steps < kShortStepsRead;
    trace::record({got, next.begin, 0, call.subject, call.track, trace::Kind::kStep});
  }

  timed.events[2] = next.event;
  if (!next.event || next.place.gpu != timed.gpu) timed.gpu = nullptr;
  if (timed.gpu == nullptr && loop.unread.empty()) return trace::record(call);
  loop.unread.push_back(std::move(timed));
  read_events(loop);
}

void StepMeter::read_events(Loop& loop) {
  for (; !loop.unread.empty(); loop.unread.pop_front()) {
    auto& [call, gpu, events] = loop.unread.front();
    try {
      if (gpu != nullptr) {
        const Gpu::Scope scope(*gpu);
        // The loop may have changed streams, so one event does not answer for the others.
        const auto passed = [device = gpu](const Event& event) {
          return device->has_passed(event);
        };
        if (std::all_of(events.rbegin(), events.rend(), passed)) {
          const trace::Time lost = time_between(*gpu, events[0], events[1]);
          call.busy = time_between(*gpu, events[1], events[2]);
          call.lost = lost;
          call.on_device = true;
        } else if (loop.unread.size() <= kMaxUnread) {
          return;
        }
      }
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the host's times remain
    }
    trace::record(call);
    if (!call.on_device) continue;

    // The device has a clock of its own, but cannot reach an event before that is recorded.
    const trace::Time asked = std::max(loop.device_time, call.begin);
    const trace::Time fed = asked + call.lost;
    loop.device_time = fed + call.busy;
    trace::record({asked, fed, 0, call.subject, call.track, trace::Kind::kStarved});
    trace::record({fed, loop.device_time, 0, call.subject, call.track, trace::Kind::kDeviceStep});
  }
}

bool StepMeter::catch_up() {
  bool complete = true;
  for (const auto& each : loops_) {
    Lock listing(mutex_);
    Loop* loop = each.get();
    listing.unlock();
    if (loop == nullptr) continue;
    const Lock lock(loop->mutex);
    read_events(*loop);
    complete &= loop->unread.empty();
  }
  return complete;
}

}  // namespace forebay::detail
