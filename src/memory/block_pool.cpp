#include "memory/block_pool.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "core/system.hpp"
#include "core/text.hpp"
#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;
constexpr std::size_t kLargestRingChunk = std::size_t{1} << 20U;

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

std::size_t minus(std::size_t a, std::size_t b) { return a > b ? a - b : 0; }

// Fresh pages, huge where they fit whole: faulting those in is several times faster.
std::byte* map_pages(std::size_t size) {
  const std::size_t slack = size >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* data = static_cast<std::byte*>(mapped);
  if (slack == 0) return data;
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t lead = round_up(address, kHugePage) - address;
  if (lead > 0) munmap(data, lead);
  munmap(data + lead + size, slack - lead);
  madvise(data + lead, size, MADV_HUGEPAGE);
  return data + lead;
}

}  // namespace

BlockPool::BlockPool(std::size_t pinned_limit, std::size_t largest)
    : largest_(largest), stats_{.pinned_limit = pinned_limit} {}

BlockPool::~BlockPool() {
  Lock lock(mutex_);
  stopping_ = true;
  janitor_needed_.notify_one();
  if (janitor_.joinable()) {
    const Unlocked unlocked(lock);
    janitor_.join();
  }
  shed(0, {}, unwanted_);
  destroy(std::exchange(unwanted_, {}), lock);
}

void BlockPool::refuse(std::string_view operation, std::size_t bytes) const {
  throw OutOfMemory(
      operation,
      concat("cannot allocate ", format_size(bytes), " of host memory; this process may use ",
             format_size(largest_), " in all. Use smaller batches or a lower depth."));
}

void BlockPool::check_size(std::string_view operation, std::size_t bytes) const {
  if (bytes > largest_) refuse(operation, bytes);
}

Lease BlockPool::acquire(std::string_view operation, std::size_t bytes, Bound bound) {
  check_size(operation, bytes);
  const std::size_t size = round_up(buffer_size_for(bytes), page_size());

  Lock lock(mutex_);
  auto idle = bound == Bound::kDevice ? pinned_.take(size) : std::nullopt;
  if (!idle) idle = pageable_.take(size);
  if (idle) {
    lock.unlock();
    return lend(std::move(*idle));
  }

  // Sizes have moved on. Don't let the blocks that they left behind pile up.
  if (!janitor_.joinable()) janitor_ = start_thread("forebay-pool", [this] { tidy(); });
  shed(worth_keeping(demand_), {}, unwanted_);
  if (!unwanted_.empty()) janitor_needed_.notify_one();

  const auto map = [&] {
    const Unlocked unlocked(lock);
    return map_pages(size);
  };
  std::byte* data = map();
  if (data == nullptr) {
    shed(0, {}, unwanted_);
    destroy(std::exchange(unwanted_, {}), lock);
    data = map();
  }
  if (data == nullptr) refuse(operation, bytes);
  stats_.host_bytes += size;
  ++stats_.host_allocations;
  lock.unlock();
  return lend(std::unique_ptr<Block>(new Block(data, size)));
}

bool BlockPool::pin(Block& block, Gpu& gpu) {
  using enum Block::State;
  Lock lock(mutex_);
  if (block.state_ != kPageable) return block.state_ == kPinned;
  if (const auto excess = excess_pinned(block.size_); excess > 0 && excess <= pinned_.bytes()) {
    Blocks stale;  // only stale ones make way, or busy blocks would unpin each other for ever
    pinned_.shed(pinned_.bytes() - excess, kIdleLifetime, stale);
    destroy(stale, lock);
  }
  if (block.state_ != kPageable || excess_pinned(block.size_) > 0) return false;

  block.state_ = kPinning;
  stats_.pinned_bytes += block.size_;
  bool pinned = false;
  {
    const Unlocked unlocked(lock);
    // A fork would copy pinned pages at once or, on old kernels, part us from those the GPU reads.
    madvise(block.data_, block.size_, MADV_DONTFORK);
    pinned = gpu.pin(block.data_, block.size_);
    if (!pinned) madvise(block.data_, block.size_, MADV_DOFORK);
  }
  block.state_ = pinned ? kPinned : kRefused;
  block.pinner_ = &gpu;
  if (!pinned) stats_.pinned_bytes -= block.size_;
  return pinned;
}

Lease BlockPool::acquire_ring_chunk(Gpu& gpu) {
  Lock lock(mutex_);
  const std::size_t size = ring_chunk_size();
  if (auto idle = ring_.take(size)) {
    lock.unlock();
    return lend(std::move(*idle));
  }
  if (size == 0 || stats_.pinned_bytes + size > stats_.pinned_limit) return nullptr;

  const auto charge = [&](std::size_t amount) {
    for (auto* total : {&stats_.host_bytes, &stats_.pinned_bytes, &ring_bytes_}) *total += amount;
  };
  charge(size);
  lock.unlock();
  // The driver's own memory, which it may still grant when it refuses to register ours.
  auto* data = static_cast<std::byte*>(gpu.allocate_pinned(size));
  if (data == nullptr) {
    lock.lock();
    charge(-size);
    return nullptr;
  }
  std::unique_ptr<Block> chunk(new Block(data, size));
  chunk->state_ = Block::State::kRing;
  chunk->pinner_ = &gpu;
  return lend(std::move(chunk));
}

void BlockPool::change_demand(std::size_t from, std::size_t to) {
  const Lock lock(mutex_);
  demand_ = demand_ - from + to;
  if (to < from) wake_janitor();
}

void BlockPool::set_pinned_limit(std::size_t bytes) {
  Lock lock(mutex_);
  if (std::exchange(stats_.pinned_limit, bytes) == bytes) return;
  ring_.shed(0, {}, unwanted_);  // the chunks' size follows the limit
  destroy(std::exchange(unwanted_, {}), lock);
  destroyed_.wait(lock, [&] { return destroyers_ == 0; });
  pinned_.shed(minus(pinned_.bytes(), excess_pinned(0)), {}, unwanted_);
  destroy(std::exchange(unwanted_, {}), lock);
}

MemoryStats BlockPool::stats() const {
  const Lock lock(mutex_);
  MemoryStats stats = stats_;
  stats.idle_host_bytes = pageable_.bytes() + pinned_.bytes() + ring_.bytes();
  return stats;
}

Lease BlockPool::lend(std::unique_ptr<Block> block) {
  return {block.release(), [this](Block* spent) { take_back(std::unique_ptr<Block>(spent)); }};
}

void BlockPool::take_back(std::unique_ptr<Block> block) {
  using enum Block::State;
  if (birthplace_.inherited()) return;
  const Lock lock(mutex_);
  const std::size_t size = block->size_;
  const auto state = block->state_;
  if ((state == kPinned && excess_pinned(0) > 0) || (state == kRing && size != ring_chunk_size())) {
    unwanted_.push_back(std::move(block));  // the limit changed while it was out
    janitor_needed_.notify_one();
    return;
  }
  (state == kPinned ? pinned_ : state == kRing ? ring_ : pageable_).put(std::move(block), size);
  wake_janitor();
}

void BlockPool::destroy(const Blocks& blocks, Lock& lock) {
  using enum Block::State;
  ++destroyers_;
  for (const auto& block : blocks) {
    const auto state = block->state_;
    {
      const Unlocked unlocked(lock);
      if (state == kRing) {
        block->pinner_->free_pinned(block->data_);
      } else if (state != kPinned || block->pinner_->unpin(block->data_)) {
        munmap(block->data_, block->size_);  // else the driver would claim its next owner's pages
      }
    }
    stats_.host_bytes -= block->size_;
    if (state == kPinned || state == kRing) stats_.pinned_bytes -= block->size_;
    if (state == kRing) ring_bytes_ -= block->size_;
  }
  if (--destroyers_ == 0) destroyed_.notify_all();
}

// Pinned blocks cost the most to make again, so they are the last to go.
void BlockPool::shed(std::size_t keep, Clock::duration age, Blocks& out) {
  pageable_.shed(minus(keep, pinned_.bytes()), age, out);
  pinned_.shed(keep, age, out);
  if (keep == 0) ring_.shed(0, age, out);
}

void BlockPool::wake_janitor() {
  if (std::exchange(janitor_asleep_, false)) janitor_needed_.notify_one();
}

void BlockPool::tidy() {
  Lock lock(mutex_);
  while (!stopping_) {
    shed(worth_keeping(demand_), kIdleLifetime, unwanted_);
    if (!unwanted_.empty()) {
      destroy(std::exchange(unwanted_, {}), lock);
    } else if (demand_ + pageable_.bytes() + pinned_.bytes() + ring_.bytes() > 0) {
      janitor_needed_.wait_for(lock, std::chrono::milliseconds(kIdleLifetime) / 4);
    } else {
      janitor_asleep_ = true;
      janitor_needed_.wait(lock);
    }
  }
}

// The ring takes at most a quarter of the limit.
std::size_t BlockPool::ring_chunk_size() const {
  const std::size_t share = stats_.pinned_limit / 4 / kRingChunks;
  return std::min(kLargestRingChunk, share / page_size() * page_size());
}

// By how much the limit would be passed if `more` bytes of blocks were pinned.
std::size_t BlockPool::excess_pinned(std::size_t more) const {
  const std::size_t ring = std::max(ring_bytes_, kRingChunks * ring_chunk_size());
  return minus(stats_.pinned_bytes - ring_bytes_ + more + ring, stats_.pinned_limit);
}

}  // namespace forebay::detail
