#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "device/gpu.hpp"
#include "memory/block_pool.hpp"

namespace forebay::detail {

// Pins the user's own memory where it lies, within the pool's limit. A range can be registered only
// once, so those who want the same memory share it. Callable from any thread; may take seconds.
class UserPins {
 public:
  struct Answer {
    // Keeps the range pinned. Drop it only after the GPU's last read, and never in a forked child.
    std::shared_ptr<const void> hold = nullptr;
    std::string refusal = {};    // why there is none
    bool burdens_forks = false;  // they are private pages that we pinned, which a fork copies
  };

  explicit UserPins(BlockPool& blocks) : blocks_(blocks) {}

  // No hold, unless an earlier call has pinned all of the range.
  [[nodiscard]] Answer share(std::span<const std::byte> range);

  // The driver refuses any copy that is only partly in a pinned range, the user's own included. So
  // give a whole allocation, not a slice of one.
  [[nodiscard]] Answer pin(Gpu& gpu, std::span<const std::byte> range);

 private:
  struct Pin {
    Gpu& gpu;
    std::span<const std::byte> range;
    bool is_private;
    std::size_t holders = 0;
  };

  Answer find(std::span<const std::byte> range);
  Answer hold(std::list<Pin>::iterator pin);

  BlockPool& blocks_;
  std::mutex mutex_;  // held across the driver's calls, so that the list always agrees with it
  std::list<Pin> pins_;
};

}  // namespace forebay::detail
