#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "forebay/array.hpp"
#include "forebay/batch.hpp"
#include "forebay/device.hpp"
#include "forebay/stats.hpp"

namespace forebay {

struct PrefetchOptions {
  Device device = Device::cpu();
  std::size_t depth = 2;  // batches read ahead; with 0, next() does all the work and waits for it
};

// Runs a source on its own thread and brings its batches to a device, in order, ahead of need.
class Prefetcher {
 public:
  // Returns the next batch, or nothing at the end. The memory must stay as it is until the next
  // call, and may be reused from then on.
  using Source = std::function<std::optional<std::vector<ArrayView>>()>;

  // Starts reading at once. Throws DeviceError if the device cannot be had.
  explicit Prefetcher(Source source, PrefetchOptions options = {});
  Prefetcher(Prefetcher&&) noexcept;
  Prefetcher& operator=(Prefetcher&&) noexcept;
  ~Prefetcher();  // closes, then waits for a call of the source that is under way

  // The next batch, or nothing at the end. An exception from the source is rethrown at its place,
  // and later batches follow it. A Timeout loses nothing. One thread at a time.
  [[nodiscard]] std::optional<Batch> next(NextOptions options = {});

  // Drops what was read ahead, and makes next() throw Closed. Any thread; never waits.
  void close();

  [[nodiscard]] Stats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace forebay
