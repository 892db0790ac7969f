// Makes batches on another thread while the main thread consumes them.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <forebay/forebay.hpp>
#include <iostream>
#include <optional>
#include <span>
#include <vector>

namespace {

constexpr int kBatches = 100;
constexpr std::int64_t kRows = 64;
constexpr std::int64_t kColumns = 1024;

// Refills one buffer for every batch. That is safe: Forebay captures a batch before it asks for
// the next.
class Source {
 public:
  std::optional<std::vector<forebay::ArrayView>> operator()() {
    if (made_ == kBatches) return std::nullopt;
    std::ranges::fill(buffer_, static_cast<float>(made_++));
    return std::vector{forebay::ArrayView{
        .data = buffer_.data(), .dtype = forebay::dtype_of<float>(), .shape = {kRows, kColumns}}};
  }

 private:
  std::vector<float> buffer_ = std::vector<float>(kRows * kColumns);
  int made_ = 0;
};

}  // namespace

int main() try {
  // With Device::cuda(), `data` below is a device address, ready for a kernel.
  forebay::Prefetcher batches(Source{}, {.device = forebay::Device::cpu(), .depth = 2});

  float expected = 0;
  while (const std::optional<forebay::Batch> batch = batches.next()) {
    const forebay::Array& array = (*batch)[0];
    const std::span values(static_cast<const float*>(array.data), array.bytes / sizeof(float));
    if (std::ranges::count(values, expected++) != kRows * kColumns) {
      std::cerr << "A batch arrived with the wrong values.\n";
      return EXIT_FAILURE;
    }
  }

  const forebay::Stats stats = batches.stats();
  std::cout << "Received " << stats.batches << " batches (" << stats.bytes << " bytes) and waited "
            << stats.consumer_wait_s * 1e3 << " ms for them.\n";
  return stats.batches == kBatches ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
