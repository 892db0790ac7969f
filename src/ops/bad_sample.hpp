#pragma once

#include <stdexcept>
#include <string>

namespace forebay::detail {

// One sample cannot be read or decoded. what() goes on from its name: "is truncated. ..."
class BadSample : public std::runtime_error {
 public:
  explicit BadSample(const std::string& problem, int error_number = 0)
      : std::runtime_error(problem), code(error_number) {}

  int code;  // errno, if a system call failed
};

}  // namespace forebay::detail
