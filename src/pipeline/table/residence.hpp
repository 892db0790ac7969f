#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "device/gather.hpp"
#include "forebay/table.hpp"
#include "ops/rows.hpp"
#include "pipeline/runtime.hpp"
#include "pipeline/table/hot_rows.hpp"

namespace forebay::detail {

// What a table has on its GPU: a copy of the hot rows, and a way for kernels to read the others.
// Callable from any thread. It must outlive those kernels and, in a forked child, be leaked.
class Residence {
 public:
  using Read = std::function<void(RowIds ids, std::byte* to)>;

  // Starts the GPU only if the options need it. `read` fills the cache, a piece at a time.
  Residence(Runtime& runtime, std::string operation, const Rows& rows, const TableOptions& options,
            const Read& read);

  [[nodiscard]] const HotRows& hot() const { return hot_; }

  // A job with only its tables filled in; `far` is zero if the misses must be staged. Under kAuto,
  // the first call whose ids came from the device tries to pin the table.
  [[nodiscard]] DeviceGather sources(bool ids_from_device);

  [[nodiscard]] bool is_mapped() const { return far_ != 0; }
  [[nodiscard]] bool burdens_forks() const { return burdens_forks_; }
  [[nodiscard]] const std::string& fallback_reason() const { return fallback_reason_; }

 private:
  [[nodiscard]] Gpu& gpu() const { return runtime_.uploader(operation_, device_.index()).gpu(); }
  [[nodiscard]] std::string map();  // gives the reason for a refusal
  void fill_cache(const Read& read);

  Runtime& runtime_;
  const std::string operation_;
  const Rows& rows_;
  const Device device_;
  const GatherMethod method_;
  std::string fallback_reason_;

  HotRows hot_;
  std::shared_ptr<Slot> cache_;

  std::once_flag tried_mapping_;
  std::shared_ptr<const void> pin_;
  std::atomic<DeviceAddress> far_ = 0;
  std::atomic<bool> burdens_forks_ = false;
};

}  // namespace forebay::detail
