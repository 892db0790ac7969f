#pragma once

#include <memory>
#include <span>

#include "forebay/array.hpp"
#include "pipeline/lane.hpp"

namespace forebay::detail {

struct Input {
  ArrayView view;
  bool to_device = false;

  // Set when the memory stays as it is for as long as this is held. If it is also pinned, it goes
  // to the device without a copy on the host.
  std::shared_ptr<const void> borrowed = nullptr;
};

// Copies the inputs into pooled blocks and commits them. Afterwards, only borrowed memory is still
// in use. If it throws, the ticket is still open.
void stage(Lane& lane, Ticket ticket, std::span<const Input> inputs);

}  // namespace forebay::detail
