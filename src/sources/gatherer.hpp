#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ops/rows.hpp"
#include "pipeline/lane.hpp"

namespace forebay::detail {

// Fills a lane with rows of arrays, on threads of its own and on a consumer's that would wait.
class Gatherer {
 public:
  struct Field {
    std::shared_ptr<const Rows> rows;
    bool to_device = false;
  };

  // Gives a ticket's row numbers, which must be in range. Runs on any of those threads.
  using Pick = std::function<void(Ticket, std::vector<std::int64_t>&)>;

  Gatherer(std::shared_ptr<Lane> lane, std::vector<Field> fields, Pick pick, std::size_t threads);
  Gatherer(const Gatherer&) = delete;
  ~Gatherer() { stop(); }

  // For the consumer: makes batches until the front one is ready, or all are being made.
  void help(const Wait& wait);

  void stop();  // closes the lane, and returns once no thread of its own reads the fields

 private:
  void run();
  void make(Ticket ticket, std::vector<std::int64_t>& ids);
  void read(RowIds ids, const std::vector<std::byte*>& places);

  const std::shared_ptr<Lane> lane_;
  const std::vector<Field> fields_;
  const Pick pick_;
  std::size_t row_bytes_ = 0;
  bool bypasses_cache_ = false;
  std::atomic<bool> cold_ = false;  // the latest batch waited for storage
  std::atomic<std::size_t> batch_bytes_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex join_mutex_;
  std::vector<std::thread> threads_;
  const bool has_threads_;
};

}  // namespace forebay::detail
