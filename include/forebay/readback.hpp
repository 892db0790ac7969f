#pragma once

#include <memory>
#include <vector>

#include "forebay/array.hpp"
#include "forebay/batch.hpp"
#include "forebay/device.hpp"

namespace forebay {

// Arrays on their way to the host, as they were when this was made. There is no way to see the
// bytes early. Callable from any thread, and may be destroyed at any time, without waiting.
class Readback {
 public:
  // Takes a snapshot of `arrays`, which lie on `device`: on the CPU at once, and on a GPU in the
  // order of `stream`, so that later work there may overwrite or free them. On a GPU they must be
  // row-major and in native byte order.
  //
  // It waits for a GPU in two cases only: when the stream has a long backlog of readbacks, for
  // the oldest, and when the GPU has no room for the snapshot, for the whole transfer.
  //
  // Throws Error, having enqueued nothing, if the stream is capturing a graph.
  Readback(const std::vector<ArrayView>& arrays, Device device, Stream stream = nullptr);

  // Whether get() would return or throw without waiting.
  [[nodiscard]] bool ready() const;

  // Waits for the arrays, which are in pageable memory. Each call gives the same memory. Throws
  // Timeout, which loses nothing, or what stopped the transfer: DeviceError or OutOfMemory.
  [[nodiscard]] Batch get(TimeLimit timeout = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace forebay
