#include "table/device_cache.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "forebay/error.hpp"
#include "pipeline/lane.hpp"

namespace forebay::detail {

DeviceCache::DeviceCache(Runtime& runtime, std::string operation, const Rows& rows,
                         const TableOptions& options, const Read& read,
                         std::span<const std::byte> allocation)
    : runtime_(runtime),
      operation_(std::move(operation)),
      rows_(rows),
      device_(options.device),
      method_(options.method) {
  runtime_.require_gpu(operation_, device_.index());
  if (rows_.row_bytes() == 0 || rows_.count() == 0) return;
  HotRows hot(std::min(rows_.count(), options.device_cache / rows_.row_bytes()), options.hot);
  if (hot.size() == 0 && method_ != GatherMethod::kDirect) return;
  if (!gpu().load_gather()) {
    fallback_reason_ =
        concat("every row is staged, and none cached: ", gpu().gather_refusal(), ".");
    return;
  }
  hot_ = std::move(hot);
  if (hot_.size() > 0) fill_cache(read);
  if (method_ != GatherMethod::kDirect) return;
  if (const std::string refusal = pin(allocation); !refusal.empty()) {
    fallback_reason_ = concat("the table is staged, not read directly: ", refusal, ".");
  }
}

std::span<const std::byte> DeviceCache::extent() const {
  const auto run = rows_.dense_rows();
  if (!run || rows_.count() == 0) return {};
  const auto [begin, end] = gather_kernel::extent_of(reinterpret_cast<DeviceAddress>(run->first),
                                                     run->step, rows_.count(), rows_.row_bytes());
  return {reinterpret_cast<const std::byte*>(begin), end - begin};
}

std::string DeviceCache::pin(std::span<const std::byte> allocation) {
  const auto range = extent();
  if (range.empty()) {
    return "that needs each row to lie in memory in one piece, in native byte order";
  }
  if (map() != 0) return {};
  const bool holds_rows = allocation.data() <= range.data() &&
                          range.data() + range.size() <= allocation.data() + allocation.size();
  auto answer = runtime_.user_pins().pin(gpu(), holds_rows ? allocation : range);
  if (!answer.hold) return answer.refusal;
  keep(std::move(answer));
  is_mapped_ = true;
  return {};
}

void DeviceCache::keep(UserPins::Answer answer) {
  if (!answer.hold) return;
  pin_ = std::move(answer.hold);
  burdens_forks_ = answer.burdens_forks;
  releaser_ = &gpu().releaser();
}

// It asks the driver each time, since the user may undo a pin of their own.
DeviceAddress DeviceCache::map() {
  const auto run = rows_.dense_rows();
  const auto range = extent();
  const auto is_pinned = [&] { return gpu().is_pinned(range.data(), range.size()); };
  const Lock lock(pin_mutex_);
  if (!pin_ && !range.empty() && is_pinned()) keep(runtime_.user_pins().share(range));
  is_mapped_ = !range.empty() && (pin_ || is_pinned()) && gpu().load_gather();
  if (!run || !is_mapped_) return 0;
  return gpu().mapped_address(const_cast<std::byte*>(range.data())) + (run->first - range.data());
}

// Each piece has arrived before the next is read, so an exception leaves no copy under way.
void DeviceCache::fill_cache(const Read& read) {
  const std::size_t width = rows_.row_bytes();
  const std::size_t bytes = hot_.size() * width;
  Gpu& device = gpu();
  DeviceAddress address = device.allocate(bytes);
  if (address == 0) {
    runtime_.uploader(operation_, device_.index()).make_room();
    address = device.allocate(bytes);
  }
  if (address == 0) {
    throw OutOfMemory(
        operation_, concat(device.name(), " has no room for a cache of ", format_size(bytes), "; ",
                           format_size(device.available_bytes()),
                           " is free. Lower device_cache, or make the table before the framework "
                           "reserves the memory."));
  }
  cache_ = {new Slot(device, address, bytes), [bytes](Slot* slot) {
              slot->gpu().free(slot->address(), bytes);
              delete slot;
            }};
  releaser_ = &device.releaser();

  const auto lane = Lane::open(
      runtime_, {.operation = operation_, .device = device_, .depth = 1, .settle = true});
  const std::size_t most = std::clamp<std::size_t>(Uploader::kPieceBytes / width, 1, hot_.size());
  const Lease block = runtime_.blocks().acquire(operation_, most * width, Bound::kDevice);
  std::int64_t next = 0;
  for (std::size_t done = 0; done < bytes;) {
    const auto ids = hot_.ids_from(next, most);
    read(ids, block->data());
    auto staged = std::make_shared<StagedBatch>();
    staged->slot = cache_;
    staged->transfers.push_back({block->data(), ids.size() * width, done, block});
    const Ticket ticket = lane->claim();
    lane->commit(ticket, std::move(staged));
    std::ignore = lane->front();
    lane->pop(ticket);
    done += ids.size() * width;
    next = ids.back() + 1;
  }
}

DeviceGather DeviceCache::sources(bool ids_from_device) {
  const bool is_direct =
      method_ == GatherMethod::kDirect || (method_ == GatherMethod::kAuto && ids_from_device);
  DeviceGather job{.row_bytes = rows_.row_bytes(),
                   .near = cache_ ? cache_->address() : 0,
                   .near_rows = hot_.size()};
  if (is_direct) job.far = map();
  if (const auto run = rows_.dense_rows(); run && job.far != 0) {
    job.far_step = run->step;
    job.far_rows = rows_.count();
  }
  return job;
}

}  // namespace forebay::detail
