// Gathers rows of a table, and checks them.

#include <cstdint>
#include <cstdlib>
#include <exception>
#include <forebay/forebay.hpp>
#include <iostream>
#include <numeric>
#include <vector>

int main() try {
  constexpr std::int64_t kRows = 10'000;
  constexpr std::int64_t kWidth = 64;
  std::vector<float> features(kRows * kWidth);
  std::iota(features.begin(), features.end(), 0.0F);

  // For a GPU: {.device = forebay::Device::cuda(0), .device_cache = bytes}.
  const forebay::FeatureTable table(
      {.data = features.data(), .dtype = forebay::dtype_of<float>(), .shape = {kRows, kWidth}});

  const std::vector<std::int64_t> ids{9'999, 7, 7, 512};
  const forebay::Batch batch = table.gather(ids);
  const auto* row = static_cast<const float*>(batch[0].data);
  for (const std::int64_t id : ids) {
    if (row[0] != features[id * kWidth]) return EXIT_FAILURE;
    row += kWidth;
  }
  std::cout << "Gathered " << ids.size() << " rows (" << batch[0].bytes << " bytes).\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
