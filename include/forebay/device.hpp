#pragma once

namespace forebay {

// Where batches are delivered. GPUs are numbered as the CUDA driver numbers them.
class Device {
 public:
  static constexpr Device cpu() { return {false, 0}; }
  static constexpr Device cuda(int index = 0) { return {true, index}; }

  [[nodiscard]] constexpr bool is_cuda() const { return cuda_; }
  [[nodiscard]] constexpr int index() const { return index_; }

  friend bool operator==(const Device&, const Device&) = default;

 private:
  constexpr Device(bool cuda, int index) : cuda_(cuda), index_(index) {}

  bool cuda_;
  int index_;
};

// A CUstream or cudaStream_t of the device's primary context. Null is the legacy default stream.
using Stream = void*;

}  // namespace forebay
