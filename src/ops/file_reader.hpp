#pragma once

#include <atomic>
#include <cstddef>

#include "core/descriptor.hpp"

namespace forebay::detail {

// Reads a file through the page cache or past it. Any number of threads may read.
class FileReader {
 public:
  // Each way past the cache falls back to the next where it is refused.
  enum class Method {
    kCached,
    kDropBehind,  // RWF_DONTCACHE
    kDirect,      // O_DIRECT
    kEvict,       // a read, and POSIX_FADV_DONTNEED
  };

  // Nothing is wanted from beyond the first `size` bytes.
  FileReader(Descriptor file, std::size_t size, Method method);

  // False if the file ends too early. Throws std::system_error.
  [[nodiscard]] bool read(std::size_t offset, std::size_t bytes, std::byte* to) const;

  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] bool bypasses_cache() const { return method_ != Method::kCached; }

 private:
  // These return how much they got, or kRefused if that way of reading is not supported.
  [[nodiscard]] std::size_t read_piece(std::size_t offset, std::size_t bytes, std::byte* to) const;
  [[nodiscard]] std::size_t read_direct(std::size_t offset, std::size_t bytes, std::byte* to) const;
  [[nodiscard]] std::size_t read_some(int file, std::size_t offset, std::size_t bytes,
                                      std::byte* to, int flags) const;

  const Descriptor file_;
  const std::size_t size_;
  Descriptor direct_;
  mutable std::atomic<Method> method_;
};

}  // namespace forebay::detail
