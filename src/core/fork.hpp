#pragma once

#include <string_view>

namespace forebay::detail {

// Remembers the process that made an object. A forked child has none of the parent's threads, and
// may have its locks in any state, so it must neither use nor destroy what it inherits.
class ForkGuard {
 public:
  ForkGuard();

  [[nodiscard]] bool inherited() const noexcept;

  // Throws Error in a forked child.
  void check(std::string_view operation) const;

 private:
  unsigned forks_;
};

}  // namespace forebay::detail
