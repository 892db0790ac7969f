#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "ops/rows.hpp"
#include "sources/native_source.hpp"

namespace forebay::detail {

// Batches of the same rows of several arrays.
class RowSource final : public NativeSource {
 public:
  struct Field {
    std::shared_ptr<const Rows> rows;
    bool to_device = false;
  };

  // Gives a ticket's row numbers, which must be in range. Runs on any thread.
  using Pick = std::function<void(Ticket, std::vector<std::int64_t>&)>;

  RowSource(std::vector<Field> fields, Pick pick, std::size_t executor_threads);

  void open(Lane& lane, OpenBatch& batch) override;
  void fill(Lane& lane, OpenBatch& batch, const std::atomic<bool>& stopping) override;
  [[nodiscard]] Cost cost() const override;

 private:
  [[nodiscard]] std::size_t rows_in_piece(std::size_t rows, bool cold) const;

  const std::vector<Field> fields_;
  const Pick pick_;
  const bool is_inline_;  // only the consumer makes batches
  std::size_t row_bytes_ = 0;
  bool bypasses_cache_ = false;
  std::atomic<bool> cold_ = false;            // the latest batch waited for storage
  std::atomic<std::size_t> batch_bytes_ = 0;  // the most so far; zero before the first batch
};

}  // namespace forebay::detail
