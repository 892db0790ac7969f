#include "ops/file_rows.hpp"

#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <numeric>
#include <system_error>
#include <utility>

#include "core/layout.hpp"
#include "core/text.hpp"
#include "memory/pages.hpp"
#include "ops/copy.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kExtentsPerCall = 64;
constexpr std::int64_t kSecond = 1'000'000'000;

std::size_t to_size(std::int64_t value) { return static_cast<std::size_t>(value); }

std::int64_t to_nanoseconds(timespec time) { return time.tv_sec * kSecond + time.tv_nsec; }

FileReader::Method unmapped(FileRows::Method method) {
  switch (method) {
    case FileRows::Method::kDropBehind:
      return FileReader::Method::kDropBehind;
    case FileRows::Method::kDirect:
      return FileReader::Method::kDirect;
    case FileRows::Method::kEvict:
      return FileReader::Method::kEvict;
    default:
      return FileReader::Method::kCached;
  }
}

}  // namespace

FileRows::FileRows(Descriptor file, Options options)
    : Rows(options.operation, options.layout.dtype, options.layout.shape),
      options_(std::move(options)),
      size_(options_.header.size() + dense_bytes(options_.operation, dtype(), shape())),
      file_(std::move(file), size_, unmapped(options_.method)),
      modified_ns_(to_nanoseconds(status().st_mtim)) {
  if (options_.method != Method::kMapped) return;
  void* mapped = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
  uses_mapping_ = mapped != MAP_FAILED;
  if (uses_mapping_) mapping_ = static_cast<const std::byte*>(mapped);
}

FileRows::~FileRows() {
  if (mapping_ != nullptr) munmap(const_cast<std::byte*>(mapping_), size_);
}

void FileRows::read(RowIds ids, std::byte* to, std::size_t /*total*/) const {
  const std::size_t bytes = ids.size() * row_bytes();
  if (bytes == 0) return;
  options_.fortran_order ? read_column_major(ids, to) : read_row_major(ids, to);
  check_unchanged();  // afterwards, since a write sets the file's time before it changes a byte
  if (options_.layout.byte_swapped) {
    const bool complex = dtype().kind == DType::Kind::kComplex;
    best_kernels().copy_swapped(to, to, bytes, dtype().bytes / (complex ? 2 : 1));
  }
}

void FileRows::read_row_major(RowIds ids, std::byte* to) const {
  const std::size_t width = row_bytes();
  std::vector<Extent> extents;
  extents.reserve(ids.size());
  for (const std::int64_t id : ids) {
    const std::size_t offset = options_.header.size() + to_size(id) * width;
    if (!extents.empty() && extents.back().offset + extents.back().bytes == offset) {
      extents.back().bytes += width;
    } else {
      extents.push_back({offset, width});
    }
  }
  read_extents(extents, to);
}

// Each element of a row lies in a column of its own. Reads a column's share of the rows at a time,
// with those that lie close together in one piece, then transposes.
void FileRows::read_column_major(RowIds ids, std::byte* to) const {
  const std::size_t item = dtype().bytes;
  const std::size_t gap = uses_mapping_ ? 256 : page_size();
  std::vector<std::size_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return ids[i]; });

  std::vector<Extent> extents;
  std::vector<std::size_t> places(ids.size());  // of each row's element, in what is read
  std::size_t bytes = 0;
  for (const std::size_t i : order) {
    const std::size_t offset = options_.header.size() + to_size(ids[i]) * item;
    const std::size_t end = extents.empty() ? 0 : extents.back().offset + extents.back().bytes;
    if (extents.empty() || offset > end + gap) {
      extents.push_back({offset, item});
      bytes += item;
    } else {
      extents.back().bytes += offset + item - end;
      bytes += offset + item - end;
    }
    places[i] = bytes - item;
  }

  std::vector<std::byte> pieces(bytes);
  std::vector<std::byte> columns(ids.size() * row_bytes());
  for (std::byte* next = columns.data(); next != columns.data() + columns.size();) {
    read_extents(extents, pieces.data());
    for (const std::size_t place : places) next = std::copy_n(pieces.data() + place, item, next);
    for (Extent& extent : extents) extent.offset += to_size(shape()[0]) * item;
  }

  ArrayView view{columns.data(), dtype(), shape()};
  view.shape[0] = std::ssize(ids);
  auto stride = static_cast<std::int64_t>(item);
  for (const auto extent : view.shape)
    view.strides.push_back(std::exchange(stride, stride * extent));
  CopyJob job;
  job.add(to, view);
  job.run_shifted(0, 0);
}

void FileRows::read_extents(std::span<const Extent> extents, std::byte* to) const {
  while (!extents.empty()) {
    const auto some = extents.first(std::min(extents.size(), kExtentsPerCall));
    extents = extents.subspan(some.size());
    const bool done = uses_mapping_ && read_mapped(some, to);
    for (const Extent& extent : some) {
      if (!done) read_extent(extent, to);
      to += extent.bytes;
    }
  }
}

// The kernel copies from our mapping to our memory, and stops where we would get SIGBUS. That is
// several times faster than a pread for each row, and needs no signal handler.
bool FileRows::read_mapped(std::span<const Extent> extents, std::byte* to) const {
  std::array<iovec, kExtentsPerCall> from{};
  iovec whole{to, 0};
  for (std::size_t i = 0; i < extents.size(); ++i) {
    from[i] = {const_cast<std::byte*>(mapping_) + extents[i].offset, extents[i].bytes};
    whole.iov_len += extents[i].bytes;
    __builtin_prefetch(from[i].iov_base);
  }
  const ssize_t copied = process_vm_writev(getpid(), from.data(), extents.size(), &whole, 1, 0);
  if (copied < 0 && errno != EFAULT) uses_mapping_ = false;  // a sandbox forbids the call
  return std::cmp_equal(copied, whole.iov_len);
}

void FileRows::read_extent(Extent extent, std::byte* to) const {
  try {
    if (!file_.read(extent.offset, extent.bytes, to)) fail_as_shrunk();
  } catch (const std::system_error& error) {
    fail(concat("cannot be read: ", error.code().message(), "."));
  }
}

struct stat FileRows::status() const {
  struct stat now{};
  if (fstat(file_.descriptor(), &now) != 0) {
    fail(concat("cannot be read: ", std::generic_category().message(errno), "."));
  }
  return now;
}

// A rename, a chmod or a new link sets only the change time. So does a writer that puts the
// modification time back, which is noticed if it has changed the header.
void FileRows::check_unchanged() const {
  const struct stat now = status();
  if (to_size(now.st_size) < size_) fail_as_shrunk();
  if (to_nanoseconds(now.st_mtim) == modified_ns_) {
    if (to_nanoseconds(now.st_ctim) == checked_ctime_ns_) return;
    std::string header(options_.header.size(), '\0');
    read_extent({0, header.size()}, reinterpret_cast<std::byte*>(header.data()));
    if (header == options_.header) {
      checked_ctime_ns_ = to_nanoseconds(now.st_ctim);
      return;
    }
  }
  fail(
      "was overwritten while in use. Open it again, or write new versions under another name, and "
      "rename them.");
}

void FileRows::fail(const std::string& problem) const {
  throw FileError(options_.operation, concat(options_.name, " ", problem));
}

void FileRows::fail_as_shrunk() const {
  fail(concat("has shrunk while in use; its array needs ", size_,
              " bytes. Write new versions under another name, and rename them."));
}

}  // namespace forebay::detail
