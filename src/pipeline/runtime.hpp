#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <typeindex>
#include <utility>

#include "core/fork.hpp"
#include "core/resource_limits.hpp"
#include "core/system.hpp"
#include "core/thread_pool.hpp"
#include "forebay/stats.hpp"
#include "memory/block_pool.hpp"
#include "memory/user_pins.hpp"
#include "pipeline/uploader.hpp"

namespace forebay::detail {

// Work for one GPU that another folder keeps in the runtime, such as the downloader.
class GpuService {
 public:
  virtual ~GpuService() = default;

  virtual void stop() = 0;  // afterwards it uses no block
  [[nodiscard]] virtual const Gpu& gpu() const = 0;
};

// Everything that pipelines share. Callable from any thread; must outlive them and their batches.
class Runtime {
 public:
  // The caller included. This many outrun any link to a GPU; more only compete for the memory bus.
  static constexpr std::size_t kMaxCopyThreads = 16;

  // The process's own. It is never destroyed, so batches and threads may outlast main(). A forked
  // child leaves its parent's alone and gets a new one.
  static Runtime& get();

  Runtime(const ResourceLimits& limits, std::size_t pinned_limit);
  Runtime(const Runtime&) = delete;
  ~Runtime();

  [[nodiscard]] ThreadPool& threads() { return threads_; }
  [[nodiscard]] ThreadPool& readers() { return readers_; }  // for work that waits on storage
  [[nodiscard]] BlockPool& blocks() { return *blocks_; }
  [[nodiscard]] UserPins& user_pins() { return user_pins_; }

  // Throws DeviceError, with the reason, unless that GPU exists. Creates no context.
  void require_gpu(std::string_view operation, int index);

  // Whether anything in this process has made a context on it. Throws as require_gpu does.
  [[nodiscard]] bool has_context(std::string_view operation, int index);

  // From now on, no CUDA call on this thread spoils a graph that another thread is capturing. Does
  // nothing before a GPU has been required.
  void relax_capture_mode();

  // The first call for a GPU takes up its primary context, which can take seconds.
  [[nodiscard]] Uploader& uploader(std::string_view operation, int index);
  template <class Service>
  [[nodiscard]] Service& service(int index) {
    const auto make = [&](const Driver& driver) {
      return std::make_unique<Service>(driver, index, *blocks_, threads_);
    };
    return static_cast<Service&>(find_service(Service::kOperation, {typeid(Service), index}, make));
  }

  [[nodiscard]] MemoryStats memory_stats() const;

 private:
  using ServiceKey = std::pair<std::type_index, int>;
  using MakeService = std::function<std::unique_ptr<GpuService>(const Driver&)>;

  const Driver& driver_for(std::string_view operation, int index);
  GpuService& find_service(std::string_view operation, ServiceKey key, const MakeService& make);

  const ForkGuard fork_guard_;
  ThreadPool threads_;
  ThreadPool readers_{15};  // storage needs about 16 reads in flight, however few the cores
  std::unique_ptr<BlockPool> blocks_;
  UserPins user_pins_{*blocks_};

  std::mutex start_mutex_;  // held across the slow driver calls that start a GPU
  std::unique_ptr<Driver> driver_;
  mutable std::mutex mutex_;  // changing the maps takes both; reading them, either
  std::map<int, std::unique_ptr<Uploader>> uploaders_;
  std::map<ServiceKey, std::unique_ptr<GpuService>> services_;
};

}  // namespace forebay::detail
