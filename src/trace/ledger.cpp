#include "trace/ledger.hpp"

#include <algorithm>
#include <utility>

namespace forebay::detail::trace {
namespace {

void add_to(Ledger::Sums& sums, const Ledger::Sums& more) {
  sums.lost += more.lost;
  sums.busy += more.busy;
  sums.host_wait += more.host_wait;
  sums.host_busy += more.host_busy;
}

Ledger::Bin joined(const Ledger::Bin& a, const Ledger::Bin& b) {
  return {a.steps + b.steps, a.lost + b.lost, a.busy + b.busy, std::max(a.worst, b.worst)};
}

}  // namespace

void Ledger::add(const Call& call) {
  const bool is_batch = call.outcome == Outcome::kBatch;
  steady_ |=
      (!at_start_ && call.outcome != Outcome::kOpened) || startup_batches >= kMaxStartupBatches;
  const bool starts_epoch = at_start_;
  if (call.outcome != Outcome::kFailed) at_start_ = !is_batch;
  if (!steady_) {
    startup += call.host_wait + call.host_busy;
    startup_wait += call.host_wait;
    startup_batches += is_batch ? 1 : 0;
    return;
  }
  add_to(carried_, {call.lost, call.busy, call.host_wait, call.host_busy});
  if (!is_batch) return;

  const Sums step = std::exchange(carried_, {});
  add_to(sums, step);
  usage.cpu += call.usage.cpu;
  usage.switches += call.usage.switches;
  ++steps;
  device_steps += call.on_device ? 1 : 0;
  late_steps += 9 * step.lost > step.busy ? 1 : 0;
  if (starts_epoch) {
    ++epoch_starts;
    lost_at_starts += step.lost;
  }
  bin(step.lost, step.busy);
}

void Ledger::bin(Time lost, Time busy) {
  if (bins.size() == kMaxBins && bins.back().steps == steps_per_bin_) {
    for (std::size_t i = 0; i < kMaxBins / 2; ++i) bins[i] = joined(bins[2 * i], bins[2 * i + 1]);
    bins.resize(kMaxBins / 2);
    steps_per_bin_ *= 2;
  }
  if (bins.empty() || bins.back().steps == steps_per_bin_) bins.emplace_back();
  bins.back() = joined(bins.back(), {1, lost, busy, lost});
}

}  // namespace forebay::detail::trace
