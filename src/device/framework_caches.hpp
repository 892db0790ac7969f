#pragma once

#include <atomic>

namespace forebay::detail {

// A framework's allocator keeps the memory that its arrays have given up, so the driver can be out
// of memory while the program is not.
class FrameworkCaches {
 public:
  using Release = void (*)(int gpu);

  static void set_release(Release release) { release_ = release; }
  [[nodiscard]] static bool can_release() { return release_ != nullptr; }

  // Has the frameworks give that memory back. It runs their code, which may throw: call it on a
  // user's thread only, with no lock held and outside any Gpu::Scope.
  static void release(int gpu) {
    if (const Release call = release_) call(gpu);
  }

 private:
  static inline constinit std::atomic<Release> release_{nullptr};
};

}  // namespace forebay::detail
