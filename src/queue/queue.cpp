#include "forebay/queue.hpp"

#include <utility>

#include "forebay/error.hpp"
#include "queue/claim.hpp"
#include "queue/row_queue.hpp"

namespace forebay {

using detail::Wait;

Queue::Queue(std::int64_t capacity, const QueueOptions& options)
    : rows_(detail::RowQueue::open(detail::Runtime::get(), capacity, options)) {}

Queue& Queue::operator=(Queue&& other) noexcept {
  Queue(std::move(other)).rows_.swap(rows_);
  return *this;
}

Queue::~Queue() {
  if (rows_) rows_->close({.cancel = true});
}

// Each call holds the rows itself, so that destroying the Queue is a safe way to wake it.

void Queue::put(const std::vector<ArrayView>& sample, TimeLimit timeout) {
  std::size_t stored = 0;
  std::shared_ptr(rows_)->put("Queue.put", sample, false, Wait(timeout), stored);
}

void Queue::put_many(const std::vector<ArrayView>& batch, TimeLimit timeout) {
  std::size_t stored = 0;
  std::shared_ptr(rows_)->put("Queue.put_many", batch, true, Wait(timeout), stored);
}

Queue::Reservation Queue::reserve(std::size_t count, TimeLimit timeout) {
  return Reservation(std::shared_ptr(rows_)->reserve(count, Wait(timeout)));
}

Batch Queue::get(NextOptions options) {
  auto claim = std::shared_ptr(rows_)->claim("Queue.get", {1}, Wait(options.timeout));
  return claim.deliver(options.stream, false);
}

Batch Queue::get_many(std::size_t count, GetOptions options) {
  const detail::Want want{count, options.at_least.value_or(count)};
  auto claim = std::shared_ptr(rows_)->claim("Queue.get_many", want, Wait(options.timeout));
  return claim.deliver(options.stream, true);
}

Queue::Batches Queue::batches(std::optional<std::size_t> count, BatchesOptions options) {
  const std::size_t size = count.value_or(rows_->batch_size());
  if (size == 0) {
    throw InvalidArgument("Queue.batches", "give a count of at least 1, or set batch_size.");
  }
  return {rows_, size, options};
}

void Queue::close(const CloseOptions& options) { rows_->close(options); }

std::size_t Queue::size() const { return rows_->size(); }

Stats Queue::stats() const { return rows_->lane().stats(); }

Queue::Reservation::Reservation(std::unique_ptr<detail::Filling> filling)
    : filling_(std::move(filling)), arrays_(filling_->arrays()) {}
Queue::Reservation::Reservation(Reservation&&) noexcept = default;
Queue::Reservation& Queue::Reservation::operator=(Reservation&&) noexcept = default;
Queue::Reservation::~Reservation() = default;

void Queue::Reservation::commit() { filling_->commit(); }

Queue::Batches::Batches(std::shared_ptr<detail::RowQueue> rows, std::size_t count,
                        BatchesOptions options)
    : rows_(std::move(rows)), count_(count), options_(options) {}

Batch& Queue::Batches::Iterator::operator*() const {
  return range_->current_.value();  // NOLINT(bugprone-unchecked-optional-access)
}

Queue::Batches::Iterator& Queue::Batches::Iterator::operator++() {
  Batches& range = *range_;
  range.current_.reset();
  const detail::Want want{.most = range.count_, .takes_rest = !range.options_.drop_last};
  try {
    range.current_ =
        range.rows_->claim("Queue.batches", want, {}).deliver(range.options_.stream, true);
  } catch (const Closed&) {
    if (range.rows_->failed()) throw;
  }
  return *this;
}

}  // namespace forebay
