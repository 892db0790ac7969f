// Two threads produce samples, and the main thread consumes them in batches.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <forebay/forebay.hpp>
#include <functional>
#include <iostream>
#include <span>
#include <thread>
#include <vector>

namespace {

constexpr int kSamplesEach = 500;
constexpr std::int64_t kFeatures = 256;

// A sample is a label, and features that all equal it.
void copy_samples_in(forebay::Queue& queue) {
  std::vector<float> features(kFeatures);
  for (int label = 0; label < kSamplesEach; ++label) {
    std::ranges::fill(features, static_cast<float>(label));
    queue.put({{features.data(), forebay::dtype_of<float>(), {kFeatures}},
               {&label, forebay::dtype_of<int>()}});
  }
}

// A reservation saves the copy: the sample is written where its batch will be.
void write_samples_in_place(forebay::Queue& queue) {
  for (int label = kSamplesEach; label < 2 * kSamplesEach; ++label) {
    forebay::Queue::Reservation room = queue.reserve(1);
    std::fill_n(static_cast<float*>(room[0].data), kFeatures, static_cast<float>(label));
    *static_cast<int*>(room[1].data) = label;
    room.commit();
  }
}

// A producer that fails closes the queue, and the consumer's loop throws its error.
void produce(void (*producer)(forebay::Queue&), forebay::Queue& queue) {
  try {
    producer(queue);
  } catch (...) {
    queue.close({.cancel = true, .error = std::current_exception()});
  }
}

}  // namespace

int main() try {
  // With Device::cuda(), the features below are at a device address, ready for a kernel.
  forebay::Queue queue(128,
                       {.device = forebay::Device::cpu(),
                        .batch_size = 32,
                        .example = {{.dtype = forebay::dtype_of<float>(), .shape = {kFeatures}},
                                    {.dtype = forebay::dtype_of<int>(), .keep_on_host = true}}});

  const std::jthread feeder([&] {
    std::jthread first(produce, copy_samples_in, std::ref(queue));
    std::jthread second(produce, write_samples_in_place, std::ref(queue));
    first.join();
    second.join();
    queue.close();  // the loop ends once it has had the rest
  });

  std::vector<int> arrivals(std::size_t{2} * kSamplesEach);
  for (const forebay::Batch& batch : queue.batches()) {
    const auto* features = static_cast<const float*>(batch[0].data);
    for (const int label : std::span(static_cast<const int*>(batch[1].data), batch[1].shape[0])) {
      const bool intact =
          std::count(features, features + kFeatures, static_cast<float>(label)) == kFeatures;
      if (intact) ++arrivals.at(label);
      features += kFeatures;
    }
  }
  if (!std::ranges::all_of(arrivals, [](int times) { return times == 1; })) {
    std::cerr << "A sample was lost, repeated or damaged.\n";
    return EXIT_FAILURE;
  }
  std::cout << "Received " << arrivals.size() << " samples in " << queue.stats().batches
            << " batches.\n";
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
