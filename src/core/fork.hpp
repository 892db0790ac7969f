#pragma once

#include <string_view>

namespace forebay::detail {

// Remembers the process that made an object. A forked child has none of the parent's threads, and
// may have its locks in any state, so it must neither use nor destroy what it inherits.
class Birthplace {
 public:
  Birthplace();

  [[nodiscard]] bool inherited() const noexcept;

  // Throws Error in a forked child.
  void check(std::string_view operation) const;

 private:
  unsigned forks_;
};

// Tells a parent whether it has forked since this was made.
class ForkWatch {
 public:
  ForkWatch();

  [[nodiscard]] bool forked() const noexcept;  // a fork that is under way counts

 private:
  unsigned finished_;
};

}  // namespace forebay::detail
