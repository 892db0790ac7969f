// Test data, bounded waits, and fixtures for the stand-in driver.
#pragma once

#include <cuda.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/descriptor.hpp"
#include "core/layout.hpp"
#include "forebay/forebay.hpp"
#include "pipeline/lane.hpp"
#include "pipeline/stage.hpp"
#include "standin/control.hpp"

namespace forebay::detail {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;
inline constexpr std::size_t kBig = kBigLeafBytes;

// Only a hang lasts this long.
inline constexpr Seconds kTimeout{20};

using Bytes = std::vector<std::byte>;

Bytes noise(std::uint64_t seed, std::size_t size);
ArrayView view_of(const Bytes& bytes);
bool holds(const Array& on_host, const Bytes& expected);

// Whether the condition comes true within kTimeout.
bool eventually(const std::function<bool()>& condition);

// Whether it stays true for a moment. A slow machine can make this miss a fault, never invent one.
bool stays(const std::function<bool()>& condition);

testing::AssertionResult mentions(std::string_view text, std::string_view phrase);

// ThreadSanitizer cannot see the C++ library count an exception's owners. It would take the
// thrower's thread freeing one for a race with this thread's reading it.
void keep_current_exception();

// What the exception of this type says, or nothing if none is thrown.
template <class Exception>
std::string message_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Exception& error) {
    keep_current_exception();
    return error.what();
  }
  return "";
}

// Whether `body` returns true in a forked child.
bool in_child(const std::function<bool()>& body);

std::pair<Descriptor, Descriptor> socket_pair();
std::size_t open_descriptors();
std::size_t shared_mappings();  // of blocks

// Lowers one of the process's soft limits for a scope.
class LoweredLimit {
 public:
  LoweredLimit(int resource, rlim_t value);
  LoweredLimit(const LoweredLimit&) = delete;
  ~LoweredLimit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

// The next batch's ticket and staged batch. Throws if there is none.
Lane::Front front_of(Lane& lane);

// Stages one batch for the lane's GPU.
void put(Lane& lane, const std::vector<Bytes>& leaves);

// Borrows the next batch where it is.
Batch take(Lane& lane, Stream stream = nullptr);

// Makes device 0 current, and fails a test that leaves a violation or a wrong step behind.
class OnStandin : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // These are released when the test ends.
  Stream new_stream(int device = 0, unsigned flags = CU_STREAM_NON_BLOCKING);
  void* device_memory(std::size_t bytes, int device = 0);
  std::byte* pinned_copy_of(const Bytes& bytes);

  // Enqueues a training step that must find these bytes. check_steps() runs those so far.
  void step(Stream stream, const void* address, const Bytes& expected);
  void step(Stream stream, const Batch& batch, const std::vector<Bytes>& expected);
  void check_steps();

  static std::uint32_t checksum(const Bytes& bytes);
  static std::string take_violations();
  static CUcontext context(int device);

 private:
  std::vector<std::pair<std::uint64_t, std::uint32_t>> steps_;
  std::vector<std::function<void()>> clean_up_;
};

// Adds a runtime of the test's own, and makes sure that nothing else calls the driver.
class WithRuntime : public OnStandin {
 protected:
  void SetUp() override;
  void TearDown() override;

  void restart(std::size_t pinned_limit = kGiB);
  std::shared_ptr<Lane> open(std::size_t depth = 2, int device = 0, bool settle = false);
  [[nodiscard]] Gpu& gpu() const { return runtime->uploader("test", 0).gpu(); }

  std::unique_ptr<Runtime> runtime;
};

}  // namespace forebay::detail
