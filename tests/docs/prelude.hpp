// What the C++ blocks that are not whole programs take for granted.
#pragma once

#include <forebay/forebay.hpp>
#include <optional>
#include <vector>

inline const forebay::Stream stream = nullptr;

inline std::optional<std::vector<forebay::ArrayView>> source() {
  static float number = 0;
  if (++number > 3) return std::nullopt;
  return std::vector{forebay::ArrayView{.data = &number, .dtype = forebay::dtype_of<float>()}};
}

// Its "loss" is its input, so it needs no kernel.
inline const float* launch_step(const void* input, forebay::Stream /*stream*/) {
  return static_cast<const float*>(input);
}
