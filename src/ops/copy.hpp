#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "core/thread_pool.hpp"
#include "forebay/array.hpp"
#include "ops/kernels.hpp"

namespace forebay::detail {

// Whether runs of `bytes` that come to `total` are best copied by Kernels::copy_past_cache.
bool copies_past_cache(std::size_t bytes, std::size_t total);

// memcpy on this thread, for one of the runs that come to `total` bytes.
void copy_run(std::byte* to, const std::byte* from, std::size_t bytes, std::size_t total,
              const Kernels& kernels = best_kernels());

// Copies arrays of any strides and byte order into row-major memory, in tiles that threads share.
class CopyJob {
 public:
  // Told how many bytes are finished, counting through the arrays in the order they were added.
  using Progress = std::function<void(std::size_t)>;

  explicit CopyJob(const Kernels& kernels = best_kernels()) : kernels_(kernels) {}

  // The copy is one of several that come to this much, and so may be best kept out of the cache.
  void expect(std::size_t total) { total_ = total; }

  // The view must have passed dense_bytes(). The two must not overlap.
  void add(std::byte* to, const ArrayView& from);
  void add(std::byte* to, const std::byte* from, std::size_t bytes);

  // Does the same copy on this thread, between other addresses: for many arrays of one layout.
  void run_shifted(std::ptrdiff_t to_shift, std::ptrdiff_t from_shift) const;

  // Allocates nothing, so cannot fail. `progress` runs on this thread, at least at the end.
  void run(ThreadPool& threads, const Progress& progress = {}) const;

 private:
  struct Axis {
    std::size_t extent = 1;
    std::ptrdiff_t from_step = 0;
    std::ptrdiff_t to_step = 0;
  };

  // One array, seen as a stack of planes that are cut into tiles.
  struct Plan {
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
    std::size_t item = 1;
    std::size_t swap_unit = 1;
    std::vector<Axis> outer = {};  // innermost first
    Axis rows = {};
    Axis columns = {};
    bool in_order = true;  // its tiles fill the destination from front to back
    std::size_t tile_rows = 1;
    std::size_t tile_columns = 1;
    std::size_t tiles = 0;
    std::size_t tiles_per_task = 1;
    std::size_t first_task = 0;
    std::size_t first_byte = 0;
  };

  void cut(Plan plan, std::size_t bytes);
  [[nodiscard]] const Plan& plan_of(std::size_t task) const;
  [[nodiscard]] std::size_t bytes_before(std::size_t task) const;
  [[nodiscard]] static Plane tile_of(const Plan& plan, std::size_t tile);
  void run_task(std::size_t task) const;
  void run_tile(const Plane& tile, std::size_t swap_unit) const;

  const Kernels& kernels_;
  std::vector<Plan> plans_;
  std::size_t tasks_ = 0;
  std::size_t bytes_ = 0;
  std::size_t total_ = 0;
};

}  // namespace forebay::detail
