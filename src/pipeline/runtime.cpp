#include "pipeline/runtime.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "core/text.hpp"
#include "device/driver.hpp"
#include "device/exit_gate.hpp"
#include "forebay/error.hpp"

namespace forebay {
namespace detail {
namespace {

std::size_t default_pinned_limit(const ResourceLimits& limits) {
  constexpr const char* kVariable = "FOREBAY_PINNED_LIMIT";
  const char* text = std::getenv(kVariable);
  if (text != nullptr && *text != '\0') return parse_size(kVariable, text);
  return limits.memory / 4 / limits.local_ranks;
}

}  // namespace

Runtime& Runtime::get() {
  static constinit std::atomic<Runtime*> current{nullptr};  // no lock that a fork could leave held
  Runtime* runtime = current.load();
  if (runtime != nullptr && !runtime->fork_guard_.inherited()) return *runtime;
  const auto limits = ResourceLimits::detect();
  auto fresh = std::make_unique<Runtime>(limits, default_pinned_limit(limits));
  return current.compare_exchange_strong(runtime, fresh.get()) ? *fresh.release() : *runtime;
}

Runtime::Runtime(const ResourceLimits& limits, std::size_t pinned_limit)
    : threads_(std::min(limits.cpus, kMaxCopyThreads) - 1),
      blocks_(std::make_unique<BlockPool>(pinned_limit, limits.memory)) {}

// The copying threads use the blocks, and the blocks are unpinned through those threads' GPUs.
Runtime::~Runtime() {
  for (const auto& [index, uploader] : uploaders_) uploader->stop();
  for (const auto& [index, uploader] : uploaders_) uploader->slots().abandon_draining();
  for (const auto& [key, service] : services_) service->stop();
  for (const auto& [index, uploader] : uploaders_) uploader->gpu().releaser().await_idle();
  blocks_.reset();
}

const Driver& Runtime::driver_for(std::string_view operation, int index) {
  if (!driver_) driver_ = std::make_unique<Driver>(operation);
  if (index < 0 || index >= driver_->gpus) {
    throw DeviceError(operation, concat("there is no cuda:", index, "; this process sees ",
                                        driver_->gpus, driver_->gpus == 1 ? " GPU" : " GPUs",
                                        ". Check the index and CUDA_VISIBLE_DEVICES."));
  }
  return *driver_;
}

void Runtime::require_gpu(std::string_view operation, int index) {
  const Lock starting(start_mutex_);
  driver_for(operation, index);
}

bool Runtime::has_context(std::string_view operation, int index) {
  const Lock starting(start_mutex_);
  return driver_for(operation, index).has_context(index);
}

void Runtime::relax_capture_mode() {
  const Lock starting(start_mutex_);
  if (!driver_ || !exit_gate::enter()) return;
  auto mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver_->swap_mode(&mode);
  exit_gate::leave();
}

Uploader& Runtime::uploader(std::string_view operation, int index) {
  if (const Lock lock(mutex_); uploaders_.contains(index)) return *uploaders_.at(index);
  const Lock starting(start_mutex_);
  if (!uploaders_.contains(index)) {
    auto uploader = std::make_unique<Uploader>(driver_for(operation, index), index, *blocks_);
    const Lock lock(mutex_);
    uploaders_.emplace(index, std::move(uploader));
  }
  return *uploaders_.at(index);
}

GpuService& Runtime::find_service(std::string_view operation, ServiceKey key,
                                  const MakeService& make) {
  if (const Lock lock(mutex_); services_.contains(key)) return *services_.at(key);
  const Lock starting(start_mutex_);
  if (!services_.contains(key)) {
    auto service = make(driver_for(operation, key.second));
    const Lock lock(mutex_);
    services_.emplace(key, std::move(service));
  }
  return *services_.at(key);
}

MemoryStats Runtime::memory_stats() const {
  MemoryStats stats = blocks_->stats();
  const Lock lock(mutex_);
  for (const auto& [index, uploader] : uploaders_) {
    stats.device_bytes += uploader->gpu().allocated_bytes();
  }
  for (const auto& [key, service] : services_) {
    stats.device_bytes += service->gpu().allocated_bytes();
  }
  return stats;
}

}  // namespace detail

MemoryStats memory_stats() { return detail::Runtime::get().memory_stats(); }

void set_pinned_limit(std::size_t bytes) {
  detail::Runtime::get().blocks().set_pinned_limit(bytes);
}

}  // namespace forebay
