#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace forebay::detail {

// Ranges of memory, used up from front to back as if they were one.
class Runs {
 public:
  void add(std::uintptr_t address, std::size_t bytes) {
    if (bytes > 0) runs_.push_back({address, bytes});
    left_ += bytes;
  }

  [[nodiscard]] std::size_t left() const { return left_; }

  // Calls visit(address, offset, bytes) for each part of the next `total` bytes.
  template <class Visit>
  void take(std::size_t total, Visit visit) {
    for (std::size_t offset = 0; offset < total;) {
      Run& run = runs_[next_];
      const std::size_t bytes = std::min(run.bytes, total - offset);
      visit(run.address, offset, bytes);
      run = {run.address + bytes, run.bytes - bytes};
      if (run.bytes == 0) ++next_;
      offset += bytes;
      left_ -= bytes;
    }
  }

 private:
  struct Run {
    std::uintptr_t address;
    std::size_t bytes;
  };

  std::vector<Run> runs_;
  std::size_t next_ = 0;
  std::size_t left_ = 0;
};

}  // namespace forebay::detail
