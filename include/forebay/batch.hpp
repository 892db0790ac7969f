#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "forebay/array.hpp"
#include "forebay/device.hpp"

namespace forebay {

// The longest that a call may wait. Empty is for ever.
using TimeLimit = std::optional<std::chrono::duration<double>>;

// How a consumer asks for a batch.
struct NextOptions {
  Stream stream = nullptr;  // where the batch will be used; ignored on the CPU
  TimeLimit timeout = {};
};

// Delivered arrays, and the ownership of their memory. The holder may change them and keep them
// for as long as it likes, past the pipeline's end too.
//
// On a GPU they are valid for work enqueued, while the Batch lives, on the stream that it was
// asked for. It may be destroyed with that work pending; the stream must still exist then.
class Batch {
 public:
  Batch(std::vector<Array> arrays, std::shared_ptr<void> owner)
      : arrays_(std::move(arrays)), owner_(std::move(owner)) {}
  Batch(Batch&&) noexcept = default;
  Batch& operator=(Batch&&) noexcept = default;

  [[nodiscard]] std::size_t size() const { return arrays_.size(); }
  const Array& operator[](std::size_t index) const { return arrays_.at(index); }
  [[nodiscard]] auto begin() const { return arrays_.begin(); }
  [[nodiscard]] auto end() const { return arrays_.end(); }

 private:
  std::vector<Array> arrays_;
  std::shared_ptr<void> owner_;
};

}  // namespace forebay
