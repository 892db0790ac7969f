// How a call fails inside the stand-in.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <sstream>
#include <string>

namespace standin {

// Ends the API call in progress, which returns `code`. The runtime numbers these errors alike.
struct Error : std::exception {
  explicit Error(CUresult result) : code(result) {}

  CUresult code;
};

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Error{otherwise};
}

// The value behind an output parameter, which must not be null.
template <typename T>
T& out(T* parameter) {
  require(parameter != nullptr);
  return *parameter;
}

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// For mistakes that no error code could report.
template <typename... Parts>
[[noreturn]] void die(const Parts&... parts) {
  std::fprintf(stderr, "stand-in driver: %s\n", concat(parts...).c_str());
  std::abort();
}

}  // namespace standin
