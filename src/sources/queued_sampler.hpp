#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ops/rows.hpp"
#include "pipeline/lane.hpp"

namespace forebay::detail {

// Row numbers that one thread chooses, ticket by ticket, for an executor's threads to take.
class QueuedSampler {
 public:
  explicit QueuedSampler(std::int64_t rows) : rows_(rows) {}

  // Negative numbers count from the end. If one is out of range, the ticket gets none: false.
  bool put(Ticket ticket, RowIds ids) {
    std::vector<std::int64_t> checked(ids.begin(), ids.end());
    bool valid = true;
    for (std::int64_t& id : checked) {
      id += id < 0 ? rows_ : 0;
      valid &= id >= 0 && id < rows_;
    }
    if (!valid) checked.clear();
    const Lock lock(mutex_);
    waiting_[ticket] = std::move(checked);
    return valid;
  }

  void take(Ticket ticket, std::vector<std::int64_t>& ids) {
    const Lock lock(mutex_);
    ids = std::move(waiting_.at(ticket));
    waiting_.erase(ticket);
  }

 private:
  const std::int64_t rows_;
  std::mutex mutex_;
  std::unordered_map<Ticket, std::vector<std::int64_t>> waiting_;
};

}  // namespace forebay::detail
