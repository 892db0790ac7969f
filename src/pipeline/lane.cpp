#include "pipeline/lane.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

bool is_refusal(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const OutOfMemory&) {
    return true;
  } catch (...) {
    return false;
  }
  return false;
}

}  // namespace

std::shared_ptr<Lane> Lane::open(Runtime& runtime, LaneOptions options) {
  if (options.depth > kMostDepth) {
    throw InvalidArgument(options.operation, concat("depth is ", options.depth, ", but at most ",
                                                    kMostDepth, " batches can be read ahead."));
  }
  if (options.device.is_cuda()) runtime.require_gpu(options.operation, options.device.index());
  return {new Lane(runtime, std::move(options)), [](Lane* lane) {
            if (lane->inherited()) return;
            lane->close();
            delete lane;
          }};
}

Lane::Lane(Runtime& runtime, LaneOptions options)
    : runtime_(runtime), options_(std::move(options)), running_(options_.counters->elapsed) {}

Lock Lane::enter() const {
  birthplace_.check(options_.operation);
  return Lock(mutex_);
}

std::size_t Lane::count_room() const {
  if (options_.stores) return SIZE_MAX;
  const std::size_t depth = std::max<std::size_t>(options_.depth, waiting_consumers_ > 0 ? 1 : 0);
  const Ticket next = popped_ + entries_.size();
  return std::max(std::min(popped_ + depth, limit_), next) - next;
}

bool Lane::front_is_known() const {
  return closed_ || end_ == popped_ ||
         (!entries_.empty() && entries_.front().state == Entry::State::kReady);
}

void Lane::throw_if_closed() const {
  if (closed_) throw Closed(options_.operation, "the pipeline is closed. Make a new one.");
}

Ticket Lane::claim(const Wait& wait) {
  Lock lock = enter();
  if (running_ && !has_room()) {
    const Stopwatch::Interval waiting(counters().producer_wait);
    if (!wait.until(room_, lock, [&] { return !running_ || has_room(); })) {
      throw Timeout(options_.operation, "timed out waiting for the consumer to take a batch.");
    }
  }
  throw_if_closed();
  if (!running_) throw Closed(options_.operation, "the stream has ended.");
  entries_.emplace_back();
  return popped_ + entries_.size() - 1;
}

std::optional<Ticket> Lane::try_claim() {
  const Lock lock = enter();
  if (!running_ || !has_room()) return std::nullopt;
  entries_.emplace_back();
  return popped_ + entries_.size() - 1;
}

void Lane::commit(Ticket ticket, std::shared_ptr<Parcel> parcel) {
  if (parcel->transfers.empty()) return resolve(ticket, {Entry::State::kReady, std::move(parcel)});
  if (const Lock lock = enter(); !running_) return;
  Uploader& device = uploader();
  if (const Lock lock = enter(); running_ && !channel_) {
    uploader_ = &device;
    channel_ = device.open({.operation = options_.operation,
                            .counters = options_.counters,
                            .settle = options_.settle,
                            .retries = options_.stores,
                            .answer = [self = weak_from_this()](Ticket done, auto error) {
                              if (auto lane = self.lock()) lane->answer(done, std::move(error));
                            }});
    announce_depth();
  }
  resolve(ticket, {Entry::State::kUploading, std::move(parcel)});
}

void Lane::fail(Ticket ticket, std::exception_ptr error) {
  resolve(ticket, {Entry::State::kReady, nullptr, std::move(error)});
}

void Lane::finish(Ticket ticket) {
  {
    const Lock lock = enter();
    end_ = std::min(end_.value_or(ticket), ticket);
  }
  arrival_.notify_all();
}

void Lane::resolve(Ticket ticket, Entry entry) {
  Lock lock = enter();
  if (!running_) return;
  entries_.at(ticket - popped_) = std::move(entry);
  for (; submitted_ < popped_ + entries_.size(); ++submitted_) {
    const Entry& next = entries_[submitted_ - popped_];
    if (next.state == Entry::State::kClaimed) break;
    if (next.state == Entry::State::kUploading) {
      uploader_->submit(*channel_, submitted_, next.parcel);
    }
  }
  const bool arrived = ticket == popped_ && front_is_known();
  lock.unlock();
  if (arrived) arrival_.notify_all();
}

void Lane::answer(Ticket ticket, std::exception_ptr error) {
  Lock lock = enter();
  if (!running_) return;
  Entry& entry = entries_.at(ticket - popped_);
  entry.state = Entry::State::kReady;
  if (!error) answered_ = ticket + 1;
  entry.error = std::move(error);
  lock.unlock();
  arrival_.notify_all();
}

std::optional<Lane::Front> Lane::front(const Wait& wait) {
  Lock lock = enter();
  if (!entries_.empty() && entries_.front().error) retry_refused();
  if (!front_is_known()) {
    struct Waiter {
      std::size_t& count;
      ~Waiter() { --count; }
    } const waiter{++waiting_consumers_};
    const Stopwatch::Interval waiting(counters().consumer_wait);
    if (options_.depth == 0) {
      const Unlocked unlocked(lock);
      wait.slow_work_begins();
      room_.notify_one();
    }
    if (!wait.until(arrival_, lock, [&] { return front_is_known(); })) {
      throw Timeout(options_.operation, "timed out waiting for a batch. No batch was lost.");
    }
  }
  throw_if_closed();
  if (end_ == popped_) {
    shut_down();
    return std::nullopt;
  }
  if (const auto error = entries_.front().error) {
    if (options_.stores) std::rethrow_exception(error);
    drop_front();
    room_.notify_one();
    std::rethrow_exception(error);
  }
  return Front{popped_, entries_.front().parcel};
}

void Lane::pop(Ticket ticket, bool counted) {
  Lock lock = enter();
  if (!running_ || ticket != popped_ || end_ == popped_ || !front_is_known()) return;
  if (counted && !options_.stores) {
    for (const Leaf& leaf : entries_.front().parcel->leaves) counters().bytes += leaf.bytes;
    ++counters().batches;
  }
  drop_front();
  lock.unlock();
  room_.notify_one();
}

void Lane::drop_front() {
  entries_.pop_front();
  ++popped_;
  if (channel_) announce_depth();
  if (waiting_consumers_ > 0) arrival_.notify_all();
}

bool Lane::can_claim() const {
  const Lock lock = enter();
  return closed_ || has_room();
}

bool Lane::has_front() const {
  const Lock lock = enter();
  return front_is_known();
}

bool Lane::await_uploads(std::size_t most, const Wait& wait) {
  Lock lock = enter();
  const auto first = [&] { return std::max(answered_, popped_) - popped_; };
  const auto few = [&] {
    return !awaits_uploads_ || !channel_ || entries_.size() <= first() + most;
  };
  if (few()) return true;
  retry_refused();
  const Stopwatch::Interval waiting(counters().producer_wait);
  if (!wait.until(arrival_, lock, [&] { return few() || entries_[first()].error; })) return false;
  if (!few()) std::rethrow_exception(entries_[first()].error);
  return true;
}

void Lane::stop_awaiting_uploads() {
  const Lock lock = enter();
  awaits_uploads_ = false;
  arrival_.notify_all();
}

// Uploads go in order, so only the first that is outstanding can have been refused. A fault is
// final, and the uploader may no longer have the parcel.
void Lane::retry_refused() {
  const std::size_t first = std::max(answered_, popped_) - popped_;
  if (!options_.stores || first >= entries_.size() || !is_refusal(entries_[first].error)) return;
  entries_[first].state = Entry::State::kUploading;
  entries_[first].error = nullptr;
  announce_depth();
}

std::size_t Lane::room() const {
  const Lock lock = enter();
  return running_ ? count_room() : 0;
}

Ticket Lane::popped() const {
  const Lock lock = enter();
  return popped_;
}

std::size_t Lane::demand() const {
  const Lock lock = enter();
  return demand_;
}

Stats Lane::stats() const {
  birthplace_.check(options_.operation);
  return counters().read();
}

void Lane::set_depth(std::size_t depth) {
  const Lock lock = enter();
  options_.depth = std::min(depth, kMostDepth);
  announce_depth();
  room_.notify_all();
}

void Lane::set_limit(Ticket limit) {
  const Lock lock = enter();
  limit_ = limit;
  room_.notify_all();
}

void Lane::expect(std::size_t bytes) {
  const Lock lock = enter();
  if (bytes <= largest_) return;
  largest_ = bytes;
  announce_depth();
}

// Besides those read ahead, a loop holds its last batch until it has the next.
void Lane::announce_depth() {
  const std::size_t depth = std::max<std::size_t>(options_.depth, 1);
  const std::size_t demand = running_ ? (depth + 2) * largest_ : 0;
  if (demand != demand_) runtime_.blocks().change_demand(std::exchange(demand_, demand), demand);
  if (channel_) uploader_->set_window(*channel_, popped_, std::min(depth, options_.most_on_device));
}

Uploader& Lane::uploader() const {
  return runtime_.uploader(options_.operation, options_.device.index());
}

void Lane::close() {
  const Lock lock = enter();
  closed_ = true;
  shut_down();
  arrival_.notify_all();
}

void Lane::shut_down() {
  running_.reset();
  room_.notify_all();
  if (channel_) uploader_->close(*std::exchange(channel_, nullptr));
  for (Entry& entry : entries_) entry = {};
  announce_depth();
}

}  // namespace forebay::detail
