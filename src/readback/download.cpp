#include "readback/download.hpp"

#include <cstdint>
#include <stdexcept>
#include <utility>

#include "core/layout.hpp"
#include "trace/span.hpp"

namespace forebay::detail {

std::shared_ptr<Download> Download::create(std::span<const std::size_t> sizes) {
  std::shared_ptr<Download> download(new Download, [](Download* spent) {
    if (!spent->fork_guard_.inherited()) delete spent;
  });
  download->places_.reserve(sizes.size());
  for (const std::size_t bytes : sizes) download->places_.push_back({.bytes = bytes});
  return download;
}

std::span<const Download::Place> Download::allocate(std::string_view operation, BlockPool& blocks) {
  std::size_t total = 0;
  std::size_t small = 0;
  for (const Place& place : places_) {
    total += place.bytes;
    if (place.bytes < kBigLeafBytes) small += round_up(place.bytes, kLeafAlignment);
  }
  blocks.check_size(operation, total);
  if (small > 0) small_ = std::make_unique_for_overwrite<std::byte[]>(small + kLeafAlignment);

  auto next = round_up(reinterpret_cast<std::uintptr_t>(small_.get()), kLeafAlignment);
  for (Place& place : places_) {
    if (place.bytes >= kBigLeafBytes) {
      place.block = blocks.acquire(operation, place.bytes, Bound::kHost);
      place.data = place.block->data();
    } else if (place.bytes > 0) {
      place.data = reinterpret_cast<std::byte*>(next);
      next += round_up(place.bytes, kLeafAlignment);
    }
  }
  return places_;
}

void Download::finish(std::exception_ptr error) {
  if (error) places_.clear();
  error_ = std::move(error);
  {
    const Lock lock(mutex_);
    done_ = true;
  }
  finished_.notify_all();
}

bool Download::await(std::string_view operation, const Wait& wait) {
  if (done_) return true;
  fork_guard_.check(operation);
  const trace::Range waiting(trace::Kind::kReadbackWait, 0);
  Lock lock(mutex_);
  return wait.until(finished_, lock, [&] { return done(); });
}

std::span<const Download::Place> Download::places() const {
  if (!done_) throw std::logic_error("the download has not finished");
  if (error_) std::rethrow_exception(error_);
  return places_;
}

}  // namespace forebay::detail
