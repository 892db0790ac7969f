#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

namespace forebay {

// The base of everything Forebay throws. what() reads "operation: problem".
class Error : public std::runtime_error {
 public:
  Error(std::string_view operation, std::string_view problem)
      : std::runtime_error(std::string(operation).append(": ").append(problem)) {}

  // How many of its first samples a failed Queue::put_many left in the queue. Otherwise zero.
  std::size_t stored = 0;
};

// An argument can never work. The call changed nothing.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

// An id names no row of its table.
class OutOfRange : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

// The host or the device has no room for a batch.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// The GPU is absent, or its driver reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

// The pipeline was closed before or during the call, or is closed and has run out.
class Closed : public Error {
 public:
  using Error::Error;
};

// A wait ran out. The pipeline stays usable.
class Timeout : public Error {
 public:
  using Error::Error;
};

}  // namespace forebay
