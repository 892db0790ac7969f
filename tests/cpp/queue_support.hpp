// Samples that tell who they are, and calls that run beside a test.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <numeric>

#include "queue/claim.hpp"
#include "support.hpp"

namespace forebay::detail {

using Numbers = std::vector<std::uint64_t>;

inline constexpr Seconds kAtOnce{0};

inline Numbers ids_from(std::uint64_t first, std::size_t count) {
  Numbers ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

// Each sample is an id, which stays on the host, and a payload that follows from the id.
struct Samples {
  Samples(Numbers numbers, std::size_t payload_bytes)
      : ids(std::move(numbers)), width(payload_bytes) {
    static const Bytes kNoise = noise(1, 5 * kMiB);
    payloads.resize(ids.size() * width);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      std::memcpy(&payloads[i * width], &kNoise[ids[i] % 8191], width);
    }
  }

  static std::vector<Field> fields(std::size_t width) {
    return {{dtype_of<std::uint64_t>(), {}, "id", true},
            {dtype_of<std::uint8_t>(), {static_cast<std::int64_t>(width)}, "payload"}};
  }

  [[nodiscard]] std::vector<ArrayView> one() const {
    return {{ids.data(), dtype_of<std::uint64_t>()},
            {payloads.data(), dtype_of<std::uint8_t>(), {static_cast<std::int64_t>(width)}}};
  }

  [[nodiscard]] std::vector<ArrayView> all() const {
    auto views = one();
    for (ArrayView& view : views) {
      view.shape.insert(view.shape.begin(), static_cast<std::int64_t>(ids.size()));
    }
    return views;
  }

  void write_to(const auto& reserved) const {
    std::memcpy(reserved[0].data, ids.data(), reserved[0].bytes);
    std::memcpy(reserved[1].data, payloads.data(), reserved[1].bytes);
  }

  Numbers ids;
  std::size_t width;
  Bytes payloads;
};

inline Numbers ids_in(const Batch& batch) {
  const auto* first = static_cast<const std::uint64_t*>(batch[0].data);
  const std::size_t count = batch[0].bytes / batch[0].dtype.bytes;
  return {first, first + count};
}

// A call on a thread of its own. One that hangs ends the program, since it cannot be joined.
class Background {
 public:
  explicit Background(std::function<void()> body)
      : done_(std::async(std::launch::async, std::move(body))) {}
  Background(const Background&) = delete;
  ~Background() { await(); }

  [[nodiscard]] bool is_running() const {
    return done_.wait_for(kAtOnce) != std::future_status::ready;
  }

  void join() {
    await();
    done_.get();
  }

 private:
  void await() const {
    if (!done_.valid() || done_.wait_for(2 * kTimeout) == std::future_status::ready) return;
    std::fputs("A call never returned.\n", stderr);
    std::abort();
  }

  std::future<void> done_;
};

// Error::stored of the exception of this type, or SIZE_MAX if none is thrown.
template <class Exception>
std::size_t stored_before(const std::function<void()>& body) {
  try {
    body();
  } catch (const Exception& error) {
    return error.stored;
  }
  return SIZE_MAX;
}

}  // namespace forebay::detail
