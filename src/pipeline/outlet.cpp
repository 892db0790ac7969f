#include "pipeline/outlet.hpp"

#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "core/layout.hpp"

namespace forebay::detail {

Lease Outlet::draft(std::size_t bytes) {
  if (bounds_.size() == drafts_.size()) bounds_.push_back(first_guess_);
  return drafts_.emplace_back(blocks().acquire(bytes, bounds_[drafts_.size()]));
}

void Outlet::adopt_drafts(std::span<Input> inputs) {
  if (drafts_.empty()) return;
  std::unordered_map<const void*, std::size_t> unadopted;
  for (std::size_t i = 0; i < drafts_.size(); ++i) unadopted.emplace(drafts_[i]->data(), i);
  for (Input& input : inputs) {
    if (!unadopted.contains(input.view.data) || !is_dense(input.view)) continue;
    const std::size_t i = unadopted.extract(input.view.data).mapped();
    // One that was taken for the device may be pinned, and so must not reach the user.
    if (input.to_device || bounds_[i] == Bound::kHost) input.block = drafts_[i];
    bounds_[i] = input.to_device ? Bound::kDevice : Bound::kHost;
  }
  // The others are still being read, but their arrays hold leases of their own.
  drop_drafts();
}

LaneOutlet::LaneOutlet(std::shared_ptr<Lane> lane, bool waited_for)
    : lane_(std::move(lane)), waited_for_(waited_for), blocks_(*lane_) {}

LaneOutlet::~LaneOutlet() {
  // NOLINTNEXTLINE(bugprone-unused-return-value): the parent's clocks, whose locks may be held
  if (lane_->inherited()) std::ignore = turn_.release();
}

Ticket LaneOutlet::claim(const Wait& wait) {
  if (!turn_) turn_ = std::make_unique<Turn>(lane_->claim(wait));
  drop_drafts();
  turn_->making.emplace(lane_->counters().source);
  if (waited_for_) turn_->waiting.emplace(lane_->counters().consumer_wait);
  if (const trace::Subject subject = lane_->counters().subject;
      trace::is_on() && subject != 0 && !waited_for_) {
    trace::serving() = subject;  // so that a loader which this thread reads is not taken for a loop
  }
  return turn_->ticket;
}

void LaneOutlet::begin_collation() {
  if (!trace::is_on() || !turn_ || !turn_->making) return;
  turn_->making.emplace(lane_->counters().source, trace::Kind::kCollate);
}

void LaneOutlet::put(std::span<Input> inputs, const std::function<void()>& poll) {
  turn().making.reset();
  adopt_drafts(inputs);
  stage(*lane_, turn().ticket, inputs, poll);
  end_turn();
}

void LaneOutlet::fail(std::exception_ptr error) {
  lane_->fail(turn().ticket, std::move(error));
  end_turn();
}

void LaneOutlet::finish() {
  lane_->finish(turn().ticket);
  end_turn();
}

std::optional<Ticket> LaneOutlet::ticket() const {
  return turn_ ? std::optional(turn_->ticket) : std::nullopt;
}

void LaneOutlet::stop_clocks() {
  if (!turn_) return;
  turn_->making.reset();
  turn_->waiting.reset();
}

LaneOutlet::Turn& LaneOutlet::turn() const {
  if (!turn_) throw std::logic_error("no ticket is claimed");
  return *turn_;
}

void LaneOutlet::end_turn() {
  drop_drafts();
  turn_.reset();
}

}  // namespace forebay::detail
