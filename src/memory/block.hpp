#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/descriptor.hpp"
#include "memory/free_list.hpp"

namespace forebay::detail {

class Gpu;

using BlockId = std::uint64_t;

// Page-aligned host memory from a BlockPool.
class Block {
 public:
  Block(std::byte* data, std::size_t size, BlockId shared_id = 0)
      : data_(data), size_(size), id_(shared_id == 0 ? nullptr : new BlockId(shared_id)) {}

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  // Null unless worker processes can map the block. Expires when the block is destroyed.
  [[nodiscard]] const std::shared_ptr<const BlockId>& shared_id() const { return id_; }

  // The user now holds it. If the process forks before the lease ends, a shared block first becomes
  // private memory, so that neither process sees the other's writes, and is never used again.
  void record_delivery();

  // A worker that is out of reach may still write it, so it is never used again.
  void abandon() { abandoned_ = true; }

 private:
  friend class BlockPool;
  enum class State { kPageable, kPinning, kRefused, kPinned, kRing };
  struct Delivered;

  void record_return();  // after this, `forked_` no longer changes

  std::byte* data_;
  std::size_t size_;
  State state_ = State::kPageable;  // guarded by the pool's mutex
  Gpu* pinner_ = nullptr;

  std::shared_ptr<const BlockId> id_;
  std::shared_ptr<const Descriptor> file_;
  WorkerId kept_for_ = 0;  // without a file: the one worker that has it mapped
  bool forked_ = false;
  std::atomic<bool> abandoned_ = false;
};

// A block is reused once the last lease on it is gone. Dropping one never calls the driver, and is
// safe on any thread and in a forked child.
using Lease = std::shared_ptr<Block>;

// Where a block's bytes are going. What reaches the user on the host is never pinned, since an
// asynchronous copy of the user's own could still be reading it when the lease ends.
enum class Bound { kHost, kDevice };

}  // namespace forebay::detail
