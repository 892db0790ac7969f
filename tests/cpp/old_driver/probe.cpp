// Prints why a GPU cannot be had.
#include <cstdio>
#include <exception>

#include "forebay/forebay.hpp"

int main() {
  try {
    const forebay::Prefetcher unused([] { return std::nullopt; },
                                     {.device = forebay::Device::cuda()});
  } catch (const std::exception& error) {
    std::puts(error.what());
  }
}
