#pragma once

#include <sys/stat.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/descriptor.hpp"
#include "forebay/error.hpp"
#include "ops/file_reader.hpp"
#include "ops/rows.hpp"

namespace forebay::detail {

// A file cannot be read, or is no longer what it was.
class FileError : public Error {
 public:
  using Error::Error;
};

// Rows of an array that follows a header in a file. No fault is possible, whatever happens to the
// file: only the kernel touches its pages. Once it has been written to, reads throw FileError.
// That shows in its modification time, which must be a clock tick old when this is made.
class FileRows final : public Rows {
 public:
  // The ways to read, of which each falls back to the next in its group where it is refused.
  enum class Method {
    kMapped,      // through the page cache: many rows to a system call,
    kCached,      // or one
    kDropBehind,  // past it: RWF_DONTCACHE,
    kDirect,      // O_DIRECT,
    kEvict,       // or a read and POSIX_FADV_DONTNEED
  };

  struct Options {
    std::string operation;
    std::string name;    // for errors
    std::string header;  // the bytes before the array
    ArrayView layout;    // without data
    bool fortran_order = false;
    Method method = Method::kMapped;
  };

  FileRows(Descriptor file, Options options);
  FileRows(const FileRows&) = delete;
  ~FileRows() override;

  void read(RowIds ids, std::byte* to, std::size_t total) const override;
  [[nodiscard]] bool bypasses_cache() const override { return file_.bypasses_cache(); }

 private:
  // Bytes of the file. A list of them is read into memory side by side.
  struct Extent {
    std::size_t offset;
    std::size_t bytes;
  };

  void read_row_major(RowIds ids, std::byte* to) const;
  void read_column_major(RowIds ids, std::byte* to) const;
  void read_extents(std::span<const Extent> extents, std::byte* to) const;
  [[nodiscard]] bool read_mapped(std::span<const Extent> extents, std::byte* to) const;
  void read_extent(Extent extent, std::byte* to) const;
  [[nodiscard]] struct stat status() const;
  void check_unchanged() const;
  [[noreturn]] void fail(const std::string& problem) const;
  [[noreturn]] void fail_as_shrunk() const;

  const Options options_;
  const std::size_t size_;  // of the header and the array
  const FileReader file_;
  const std::int64_t modified_ns_;
  const std::byte* mapping_ = nullptr;
  mutable std::atomic<bool> uses_mapping_ = false;
  mutable std::atomic<std::int64_t> checked_ctime_ns_ = -1;  // when the header was last compared
};

}  // namespace forebay::detail
