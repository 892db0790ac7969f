#include "memory/user_pins.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <string_view>

#include "core/text.hpp"
#include "core/wait.hpp"

namespace forebay::detail {
namespace {

struct Backing {
  bool is_file = false;  // on a disk
  bool is_private = true;
};

Backing backing_of(const void* data) {
  constexpr std::array<std::string_view, 5> kInMemory{"/memfd:", "/dev/shm/", "/dev/zero", "/SYSV",
                                                      "/anon_hugepage"};
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string mode;
    fields >> std::hex >> begin >> dash >> end >> mode;
    if (address < begin || address >= end) continue;
    const std::string path = line.substr(std::min(line.find('/'), line.size()));
    const auto is_in = [&](std::string_view prefix) { return path.starts_with(prefix); };
    return {!path.empty() && std::ranges::none_of(kInMemory, is_in), mode.ends_with('p')};
  }
  return {};
}

}  // namespace

UserPins::Answer UserPins::find(std::span<const std::byte> range) {
  const auto* end = range.data() + range.size();
  for (auto pin = pins_.begin(); pin != pins_.end(); ++pin) {
    if (pin->range.data() <= range.data() && end <= pin->range.data() + pin->range.size()) {
      return hold(pin);
    }
  }
  return {};
}

UserPins::Answer UserPins::share(std::span<const std::byte> range) {
  const Lock lock(mutex_);
  return find(range);
}

UserPins::Answer UserPins::pin(Gpu& gpu, std::span<const std::byte> range) {
  const Lock lock(mutex_);
  if (Answer shared = find(range); shared.hold) return shared;

  const Backing backing = backing_of(range.data());
  if (!blocks_.charge_pinned(range.size())) {
    return {.refusal = concat("the ", format_size(range.size()),
                              " of its array do not fit in the pinned limit of ",
                              format_size(blocks_.stats().pinned_limit),
                              ", which set_pinned_limit raises")};
  }
  // Pinned as writable, a private mapping of a file would be copied whole.
  auto* data = const_cast<std::byte*>(range.data());
  if ((backing.is_file || !gpu.pin(data, range.size())) && !gpu.pin(data, range.size(), true)) {
    blocks_.refund_pinned(range.size());
    return {.refusal = "the driver refused to pin it"};
  }
  return hold(pins_.insert(pins_.end(), {gpu, range, backing.is_private && !backing.is_file}));
}

UserPins::Answer UserPins::hold(std::list<Pin>::iterator pin) {
  const auto let_go = [this, pin](const void*) {
    const Lock lock(mutex_);
    if (--pin->holders > 0) return;
    std::ignore = pin->gpu.unpin(const_cast<std::byte*>(pin->range.data()));
    blocks_.refund_pinned(pin->range.size());
    pins_.erase(pin);
  };
  ++pin->holders;
  return {.hold = {pin->range.data(), let_go}, .burdens_forks = pin->is_private};
}

}  // namespace forebay::detail
