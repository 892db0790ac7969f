#include "ops/copy.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "core/layout.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kTaskBytes = std::size_t{512} << 10U;
constexpr std::size_t kParallelFrom = std::size_t{1} << 20U;    // below, waking a helper costs more
constexpr std::size_t kPastCacheFrom = std::size_t{16} << 20U;  // below, the reader finds it cached
constexpr std::size_t kLongRowBytes = 2048;
constexpr std::size_t kTasksPerReport = 64;
constexpr std::size_t kTransposedColumns = 128;  // the source's lines in use stay in the L1 cache

// glibc copies long runs with `rep movsb`. On Zen 3 that falls from 20 GB/s to 2 when, within their
// pages, the destination lies just past the source: for every batch, if the source reuses a buffer.
bool stalls_memcpy(const std::byte* to, const std::byte* from) {
  const auto lead = reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  return lead % 4096 > 0 && lead % 4096 < 32;
}

}  // namespace

bool copies_past_cache(std::size_t bytes, std::size_t total) {
  return total >= kPastCacheFrom && bytes >= kLongRowBytes;
}

void copy_run(std::byte* to, const std::byte* from, std::size_t bytes, std::size_t total,
              const Kernels& kernels) {
  if (copies_past_cache(bytes, total)) return kernels.copy_past_cache(to, from, bytes);
  if (bytes >= kLongRowBytes && stalls_memcpy(to, from))
    return kernels.copy_looped(to, from, bytes);
  std::memcpy(to, from, bytes);
}

void CopyJob::add(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 0) cut({.to = to, .from = from, .columns = {bytes, 1, 1}}, bytes);
}

void CopyJob::add(std::byte* to, const ArrayView& from) {
  const std::size_t item = from.dtype.bytes;
  if (item == 0 || std::ranges::find(from.shape, 0) != from.shape.end()) return;
  Plan plan{.to = to, .from = static_cast<const std::byte*>(from.data), .item = item};
  if (from.byte_swapped) {
    plan.swap_unit = from.dtype.kind == DType::Kind::kComplex && item > 1 ? item / 2 : item;
  }

  // Leave out axes of one, and join those that are one run in the source too.
  auto& axes = plan.outer;
  auto bytes = static_cast<std::ptrdiff_t>(item);
  for (std::size_t i = from.shape.size(); i-- > 0;) {
    const auto extent = static_cast<std::size_t>(from.shape[i]);
    const std::ptrdiff_t step = from.strides.empty() ? bytes : from.strides[i];
    if (extent == 1) continue;
    if (!axes.empty() &&
        step == axes.back().from_step * static_cast<std::ptrdiff_t>(axes.back().extent)) {
      axes.back().extent *= extent;
    } else {
      axes.push_back({extent, step, bytes});
    }
    bytes *= from.shape[i];
  }

  const auto take = [&](auto axis) {
    const Axis taken = *axis;
    axes.erase(axis);
    return taken;
  };
  const auto item_step = static_cast<std::ptrdiff_t>(item);
  plan.columns = axes.empty() ? Axis{1, item_step, item_step} : take(axes.begin());
  if (!axes.empty()) {
    // When the source runs along another axis, that one makes the rows: a transposition.
    const auto distance = [](const Axis& axis) {
      return axis.from_step == 0 ? PTRDIFF_MAX : std::abs(axis.from_step);
    };
    const auto closest = std::ranges::min_element(axes, {}, distance);
    plan.in_order = std::abs(plan.columns.from_step) <= std::max(distance(*closest), 4 * item_step);
    plan.rows = take(plan.in_order ? axes.begin() : closest);
  }
  cut(std::move(plan), static_cast<std::size_t>(bytes));
}

void CopyJob::cut(Plan plan, std::size_t bytes) {
  const std::size_t items = std::max<std::size_t>(1, kTaskBytes / plan.item);
  plan.tile_columns = std::min(plan.columns.extent, plan.in_order ? items : kTransposedColumns);
  plan.tile_rows = std::clamp<std::size_t>(items / plan.tile_columns, 1, plan.rows.extent);
  plan.tiles = divide_up(plan.columns.extent, plan.tile_columns) *
               divide_up(plan.rows.extent, plan.tile_rows);
  for (const Axis& axis : plan.outer) plan.tiles *= axis.extent;
  plan.tiles_per_task = std::max<std::size_t>(1, items / (plan.tile_rows * plan.tile_columns));
  plan.first_task = tasks_;
  plan.first_byte = bytes_;
  tasks_ += divide_up(plan.tiles, plan.tiles_per_task);
  bytes_ += bytes;
  plans_.push_back(std::move(plan));
}

void CopyJob::run(ThreadPool& threads, const Progress& progress) const {
  std::size_t done = 0;
  do {
    const std::size_t count = progress ? std::min(kTasksPerReport, tasks_ - done) : tasks_;
    if (bytes_ < kParallelFrom) {
      for (std::size_t i = 0; i < count; ++i) run_task(done + i);
    } else {
      const auto task = [this, done](std::size_t i) { run_task(done + i); };
      threads.parallel_for(count, task, divide_up(bytes_, kTaskBytes));
    }
    done += count;
    if (progress) progress(bytes_before(done));
  } while (done < tasks_);
}

void CopyJob::run_shifted(std::ptrdiff_t to_shift, std::ptrdiff_t from_shift) const {
  for (const Plan& plan : plans_) {
    for (std::size_t index = 0; index < plan.tiles; ++index) {
      Plane tile = tile_of(plan, index);
      tile.to += to_shift;
      tile.from += from_shift;
      run_tile(tile, plan.swap_unit);
    }
  }
}

const CopyJob::Plan& CopyJob::plan_of(std::size_t task) const {
  return *std::prev(std::ranges::upper_bound(plans_, task, {}, &Plan::first_task));
}

std::size_t CopyJob::bytes_before(std::size_t task) const {
  if (task == tasks_) return bytes_;
  const Plan& plan = plan_of(task);
  if (!plan.in_order) return plan.first_byte;
  const Plane next = tile_of(plan, (task - plan.first_task) * plan.tiles_per_task);
  return plan.first_byte + static_cast<std::size_t>(next.to - plan.to);
}

Plane CopyJob::tile_of(const Plan& plan, std::size_t tile) {
  std::byte* to = plan.to;
  const std::byte* from = plan.from;
  // Takes the next digit off `tile`, moves along the axis by it, and returns the tile's extent.
  const auto advance = [&](const Axis& axis, std::size_t per_tile) {
    const std::size_t count = divide_up(axis.extent, per_tile);
    const std::size_t index = tile % count * per_tile;
    tile /= count;
    to += static_cast<std::ptrdiff_t>(index) * axis.to_step;
    from += static_cast<std::ptrdiff_t>(index) * axis.from_step;
    return std::min(per_tile, axis.extent - index);
  };
  const std::size_t columns = advance(plan.columns, plan.tile_columns);
  const std::size_t rows = advance(plan.rows, plan.tile_rows);
  for (const Axis& axis : plan.outer) advance(axis, 1);
  return {.to = to,
          .from = from,
          .rows = rows,
          .columns = columns,
          .item = plan.item,
          .to_row_step = plan.rows.to_step,
          .from_row_step = plan.rows.from_step,
          .from_column_step = plan.columns.from_step};
}

void CopyJob::run_task(std::size_t task) const {
  const Plan& plan = plan_of(task);
  const std::size_t first = (task - plan.first_task) * plan.tiles_per_task;
  const std::size_t last = std::min(first + plan.tiles_per_task, plan.tiles);
  for (std::size_t tile = first; tile < last; ++tile) run_tile(tile_of(plan, tile), plan.swap_unit);
}

void CopyJob::run_tile(const Plane& tile, std::size_t swap_unit) const {
  const bool strided = tile.from_column_step != static_cast<std::ptrdiff_t>(tile.item);
  if (strided) kernels_.copy_strided(tile);
  if (strided && swap_unit == 1) return;

  const std::size_t row_bytes = tile.columns * tile.item;
  for (std::ptrdiff_t row = 0; row < static_cast<std::ptrdiff_t>(tile.rows); ++row) {
    std::byte* to = tile.to + row * tile.to_row_step;
    const std::byte* from = strided ? to : tile.from + row * tile.from_row_step;
    if (swap_unit > 1) {
      kernels_.copy_swapped(to, from, row_bytes, swap_unit);
    } else {
      copy_run(to, from, row_bytes, std::max(bytes_, total_), kernels_);
    }
  }
}

}  // namespace forebay::detail
