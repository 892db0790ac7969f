#include "sources/gatherer.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "core/layout.hpp"
#include "core/system.hpp"
#include "forebay/error.hpp"
#include "pipeline/reading.hpp"
#include "pipeline/stage.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{512} << 10U;
constexpr std::size_t kSharedFrom = std::size_t{4} << 20U;  // threads share a batch this large
constexpr std::size_t kInlinePieceBytes = std::size_t{96} << 10U;
constexpr std::size_t kSharedInlineFrom = std::size_t{512} << 10U;  // with no other to work on

}  // namespace

Gatherer::Gatherer(std::shared_ptr<Lane> lane, std::vector<Field> fields, Pick pick,
                   std::size_t threads)
    : lane_(std::move(lane)),
      fields_(std::move(fields)),
      pick_(std::move(pick)),
      has_threads_(threads > 0) {
  for (const Field& field : fields_) {
    row_bytes_ += field.rows->row_bytes();
    bypasses_cache_ |= field.rows->bypasses_cache();
  }
  cold_ = bypasses_cache_;
  threads_.reserve(threads);
  try {
    while (threads_.size() < threads) {
      threads_.push_back(start_thread("forebay-gather", [this] { run(); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Gatherer::stop() {
  stopping_ = true;
  lane_->close();
  const Lock lock(join_mutex_);
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void Gatherer::run() {
  std::vector<std::int64_t> ids;
  try {
    for (;;) make(lane_->claim(), ids);
  } catch (const Closed&) {  // NOLINT(bugprone-empty-catch): nobody wants more
  }
}

void Gatherer::help(const Wait& wait) {
  std::vector<std::int64_t> ids;
  // A long batch would keep the consumer from the one it waits for, and from Ctrl-C.
  while (!has_threads_ || (!cold_ && batch_bytes_ > 0 && batch_bytes_ < kSharedFrom)) {
    if (lane_->has_front()) return;
    const auto ticket = lane_->try_claim();
    if (!ticket) return;
    const Stopwatch::Interval waiting(lane_->counters().consumer_wait);
    if (cold_ || batch_bytes_ == 0 || batch_bytes_ >= kBigLeafBytes) wait.slow_work_begins();
    make(*ticket, ids);
    if (!has_threads_) return;
  }
}

void Gatherer::make(Ticket ticket, std::vector<std::int64_t>& ids) {
  try {
    const Stopwatch::Interval making(lane_->counters().source, trace::Kind::kGather);
    pick_(ticket, ids);
    std::vector<Input> inputs;
    inputs.reserve(fields_.size());
    for (const Field& field : fields_) {
      inputs.push_back({{nullptr, field.rows->dtype(), field.rows->shape()}, field.to_device});
      inputs.back().view.shape[0] = std::ssize(ids);
    }
    LaneBlocks blocks(*lane_);
    Layout layout = lay_out(blocks, inputs);
    read(ids, layout.places);
    const std::size_t bytes = ids.size() * row_bytes_;
    batch_bytes_ = std::max<std::size_t>({1, batch_bytes_, bytes});
    lane_->counters().copied_bytes += bytes;
    if (!stopping_) lane_->commit(ticket, std::move(layout.staged));  // else it may have holes
  } catch (...) {
    lane_->fail(ticket, std::current_exception());
  }
}

void Gatherer::read(RowIds ids, const std::vector<std::byte*>& places) {
  const std::size_t total = ids.size() * row_bytes_;
  if (total == 0) return;
  const bool cold = cold_;
  std::size_t rows = ids.size();
  if (cold || total >= kSharedFrom) {
    rows = std::max<std::size_t>(1, kPieceBytes / row_bytes_);
  } else if (!has_threads_ && total >= kSharedInlineFrom) {
    rows = std::max<std::size_t>(1, kInlinePieceBytes / row_bytes_);
  }
  const auto read_piece = [&](std::size_t first, std::size_t count) {
    for (std::size_t i = 0; i < fields_.size() && !stopping_; ++i) {
      const Rows& source = *fields_[i].rows;
      if (places[i] == nullptr) continue;
      source.read(ids.subspan(first, count), places[i] + first * source.row_bytes(), total);
    }
  };
  cold_ = read_in_pieces(lane_->runtime(), ids.size(), rows, cold, read_piece) || bypasses_cache_;
}

}  // namespace forebay::detail
