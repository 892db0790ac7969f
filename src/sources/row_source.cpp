#include "sources/row_source.hpp"

#include <algorithm>
#include <utility>

#include "core/layout.hpp"
#include "pipeline/reading.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{512} << 10U;
constexpr std::size_t kSharedFrom = std::size_t{4} << 20U;  // threads share a batch this large
constexpr std::size_t kInlinePieceBytes = std::size_t{96} << 10U;
constexpr std::size_t kSharedInlineFrom = std::size_t{512} << 10U;  // with no other to work on

}  // namespace

RowSource::RowSource(std::vector<Field> fields, Pick pick, std::size_t executor_threads)
    : fields_(std::move(fields)), pick_(std::move(pick)), is_inline_(executor_threads == 0) {
  for (const Field& field : fields_) {
    row_bytes_ += field.rows->row_bytes();
    bypasses_cache_ |= field.rows->bypasses_cache();
  }
  cold_ = bypasses_cache_;
}

NativeSource::Cost RowSource::cost() const {
  const std::size_t bytes = batch_bytes_;
  if (cold_ || bytes == 0 || bytes >= kSharedFrom) return Cost::kLong;
  return bytes < kBigLeafBytes ? Cost::kTiny : Cost::kShort;
}

void RowSource::open(Lane& lane, OpenBatch& batch) {
  pick_(batch.ticket, batch.ids);
  std::vector<Input> inputs;
  inputs.reserve(fields_.size());
  for (const Field& field : fields_) {
    inputs.push_back({{nullptr, field.rows->dtype(), field.rows->shape()}, field.to_device});
    inputs.back().view.shape[0] = std::ssize(batch.ids);
  }
  LaneBlocks blocks(lane);
  batch.layout = lay_out(blocks, inputs);
}

std::size_t RowSource::rows_in_piece(std::size_t rows, bool cold) const {
  const std::size_t total = rows * row_bytes_;
  if (cold || total >= kSharedFrom) return std::max<std::size_t>(1, kPieceBytes / row_bytes_);
  if (is_inline_ && total >= kSharedInlineFrom) {
    return std::max<std::size_t>(1, kInlinePieceBytes / row_bytes_);
  }
  return rows;
}

void RowSource::fill(Lane& lane, OpenBatch& batch, const std::atomic<bool>& stopping) {
  const RowIds ids = batch.ids;
  const std::size_t total = ids.size() * row_bytes_;
  const auto read_piece = [&](std::size_t first, std::size_t count) {
    for (std::size_t i = 0; i < fields_.size() && !stopping; ++i) {
      const Rows& rows = *fields_[i].rows;
      std::byte* place = batch.layout.places[i];
      if (place == nullptr) continue;
      rows.read(ids.subspan(first, count), place + first * rows.row_bytes(), total);
    }
  };
  if (total > 0) {
    const bool cold = cold_;
    const std::size_t piece = rows_in_piece(ids.size(), cold);
    cold_ = read_in_pieces(lane.runtime(), ids.size(), piece, cold, read_piece) || bypasses_cache_;
  }
  batch_bytes_ = std::max<std::size_t>({1, batch_bytes_, total});
  lane.counters().copied_bytes += total;
}

}  // namespace forebay::detail
