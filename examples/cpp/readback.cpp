// Logs each step's loss without ever waiting for it inside the loop.

#include <cstdlib>
#include <deque>
#include <exception>
#include <forebay/forebay.hpp>
#include <iostream>

int main() try {
  constexpr int kSteps = 100;
  std::deque<forebay::Readback> losses;
  int logged = 0;
  bool in_order = true;
  const auto log_oldest = [&] {
    const forebay::Batch batch = losses.front().get();
    in_order &= *static_cast<const float*>(batch[0].data) == static_cast<float>(kSteps - logged++);
    losses.pop_front();
  };

  // With Device::cuda() and the step's stream, this would be device memory that a kernel writes.
  float loss = 0;
  const forebay::ArrayView view{.data = &loss, .dtype = forebay::dtype_of<float>()};
  for (int step = 0; step < kSteps; ++step) {
    loss = static_cast<float>(kSteps - step);
    losses.push_back(forebay::Readback({view}, forebay::Device::cpu()));
    while (!losses.empty() && losses.front().ready()) log_oldest();
  }
  while (!losses.empty()) log_oldest();

  std::cout << "Logged " << logged << " losses.\n";
  return in_order && logged == kSteps ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
