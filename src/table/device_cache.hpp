#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "device/gather.hpp"
#include "forebay/table.hpp"
#include "ops/rows.hpp"
#include "pipeline/runtime.hpp"
#include "table/hot_rows.hpp"

namespace forebay::detail {

// What a table has on its GPU: a copy of the hot rows, and a way for kernels to read the others.
// Callable from any thread. It must outlive those kernels and, in a forked child, be leaked.
class DeviceCache {
 public:
  using Read = std::function<void(RowIds ids, std::byte* to)>;

  // Starts the GPU only if the options need it. `read` fills the cache, a piece at a time. If
  // `allocation` holds the rows, it is pinned in their place.
  DeviceCache(Runtime& runtime, std::string operation, const Rows& rows,
              const TableOptions& options, const Read& read, std::span<const std::byte> allocation);

  [[nodiscard]] const HotRows& hot() const { return hot_; }

  // A job with only its tables filled in; `far` is zero if the misses must be staged. kAuto pins
  // nothing, since that can make the user's own CUDA calls fail. It reads directly if the ids came
  // from the device and the table is pinned already.
  [[nodiscard]] DeviceGather sources(bool ids_from_device);

  [[nodiscard]] Releaser* releaser() const { return releaser_; }  // null if it holds no memory
  [[nodiscard]] bool is_mapped() const { return is_mapped_; }
  [[nodiscard]] bool burdens_forks() const { return burdens_forks_; }
  [[nodiscard]] const std::string& fallback_reason() const { return fallback_reason_; }

 private:
  [[nodiscard]] Gpu& gpu() const { return runtime_.uploader(operation_, device_.index()).gpu(); }
  [[nodiscard]] std::span<const std::byte> extent() const;  // of the rows; empty unless dense
  [[nodiscard]] std::string pin(std::span<const std::byte> allocation);  // gives why it did not
  void keep(UserPins::Answer answer);
  [[nodiscard]] DeviceAddress map();  // of the first row; zero unless all are pinned
  void fill_cache(const Read& read);

  Runtime& runtime_;
  const std::string operation_;
  const Rows& rows_;
  const Device device_;
  const GatherMethod method_;
  std::string fallback_reason_;

  HotRows hot_;
  std::shared_ptr<Slot> cache_;

  std::mutex pin_mutex_;
  std::shared_ptr<const void> pin_;  // null if the user has pinned it
  std::atomic<Releaser*> releaser_ = nullptr;
  std::atomic<bool> is_mapped_ = false;
  std::atomic<bool> burdens_forks_ = false;
};

}  // namespace forebay::detail
