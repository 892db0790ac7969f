#include "memory/block.hpp"

#include <pthread.h>

#include <mutex>
#include <unordered_set>

#include "memory/pages.hpp"

namespace forebay::detail {

// The shared blocks that the user holds. The mutex is held across each fork.
struct Block::Delivered {
  static Delivered& get() {
    static auto* const delivered = new Delivered;  // leases may end after static destructors
    return *delivered;
  }

  static void before_fork() {
    get().mutex.lock();
    for (Block* block : get().blocks) {
      make_pages_private(block->data_, block->size_, block->file_.get());
      block->forked_ = true;
    }
    get().blocks.clear();
  }

  static void after_fork() { get().mutex.unlock(); }

  [[gnu::constructor]] static void watch_forks() {
    get();
    pthread_atfork(before_fork, after_fork, after_fork);
  }

  std::mutex mutex;
  std::unordered_set<Block*> blocks;
};

void Block::record_delivery() {
  if (!id_) return;
  Delivered& delivered = Delivered::get();
  const std::scoped_lock lock(delivered.mutex);
  if (!forked_) delivered.blocks.insert(this);
}

void Block::record_return() {
  if (!id_) return;
  Delivered& delivered = Delivered::get();
  const std::scoped_lock lock(delivered.mutex);
  delivered.blocks.erase(this);
}

}  // namespace forebay::detail
