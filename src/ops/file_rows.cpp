#include "ops/file_rows.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <memory>
#include <numeric>
#include <system_error>
#include <utility>

#include "core/layout.hpp"
#include "core/text.hpp"
#include "memory/pages.hpp"
#include "ops/copy.hpp"

namespace forebay::detail {
namespace {

constexpr int kDontCache = 0x80;  // RWF_DONTCACHE, since Linux 6.14
constexpr std::size_t kRefused = SIZE_MAX;
constexpr std::size_t kLargestExtent = std::size_t{4} << 20U;
constexpr std::size_t kExtentsPerCall = 64;
constexpr std::int64_t kSecond = 1'000'000'000;

std::size_t to_size(std::int64_t value) { return static_cast<std::size_t>(value); }

std::int64_t to_nanoseconds(timespec time) { return time.tv_sec * kSecond + time.tv_nsec; }

}  // namespace

FileRows::FileRows(Descriptor file, Options options)
    : Rows(options.operation, options.layout.dtype, options.layout.shape),
      options_(std::move(options)),
      size_(options_.header.size() + dense_bytes(options_.operation, dtype(), shape())),
      file_(std::move(file)),
      method_(options_.method) {
  if (bypasses_cache()) {
    posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);
    const std::string itself = concat("/proc/self/fd/", file_.get());
    direct_ = Descriptor(open(itself.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC));
  } else if (void* mapped = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file_.get(), 0);
             mapped != MAP_FAILED) {
    mapping_ = static_cast<const std::byte*>(mapped);
  } else {
    method_ = Method::kCached;
  }
}

FileRows::~FileRows() {
  if (mapping_ != nullptr) munmap(const_cast<std::byte*>(mapping_), size_);
}

void FileRows::read(RowIds ids, std::byte* to, std::size_t /*total*/) const {
  const std::size_t bytes = ids.size() * row_bytes();
  if (bytes == 0) return;
  // The mapped page at a cut reads as zeros, and the file may be whole again a moment later, so
  // only a look at it afterwards shows a read to be good. One that met a change is repeated without
  // the mapping, until two agree or the rows prove to be changing all the time.
  constexpr int kAttempts = 5;
  if (stamp_ < 0) std::ignore = is_unchanged();
  std::vector<std::byte> last;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const std::int64_t before = stamp_;
    const bool mapped = attempt == 0 && method_ == Method::kMapped;
    options_.fortran_order ? read_column_major(ids, to, mapped) : read_row_major(ids, to, mapped);
    if (is_unchanged() && stamp_ == before) break;
    if (!last.empty() && std::memcmp(last.data(), to, bytes) == 0) break;
    last.assign(to, to + bytes);
  }
  if (options_.layout.byte_swapped) {
    const bool complex = dtype().kind == DType::Kind::kComplex;
    best_kernels().copy_swapped(to, to, bytes, dtype().bytes / (complex ? 2 : 1));
  }
}

void FileRows::read_row_major(RowIds ids, std::byte* to, bool mapped) const {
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
  read_extents(extents, to, mapped);
}

// Each element of a row lies in a column of its own. Reads a column's share of the rows at a time,
// with those that lie close together in one piece, then transposes.
void FileRows::read_column_major(RowIds ids, std::byte* to, bool mapped) const {
  const std::size_t item = dtype().bytes;
  const std::size_t gap = mapped ? 256 : page_size();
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
    read_extents(extents, pieces.data(), mapped);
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

void FileRows::read_extents(std::span<const Extent> extents, std::byte* to, bool mapped) const {
  while (!extents.empty()) {
    const auto some = extents.first(std::min(extents.size(), kExtentsPerCall));
    extents = extents.subspan(some.size());
    const bool done = mapped && method_ == Method::kMapped && read_mapped(some, to);
    for (const Extent& extent : some) {
      for (std::size_t at = 0; !done && at < extent.bytes; at += kLargestExtent) {
        read_extent({extent.offset + at, std::min(kLargestExtent, extent.bytes - at)}, to + at);
      }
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
  if (copied < 0 && errno != EFAULT) method_ = Method::kCached;  // a sandbox forbids the call
  return std::cmp_equal(copied, whole.iov_len);
}

void FileRows::read_extent(Extent extent, std::byte* to) const {
  if (method_ == Method::kDropBehind) {
    const std::size_t got = read_some(file_.get(), extent, to, kDontCache);
    if (got == extent.bytes) return;
    if (got != kRefused) fail_as_shrunk();
    method_ = Method::kDirect;
  }
  if (method_ == Method::kDirect) {
    if (direct_ && read_direct(extent, to)) return;
    method_ = Method::kEvict;
  }
  if (read_some(file_.get(), extent, to, 0) != extent.bytes) fail_as_shrunk();
  if (method_ == Method::kEvict) {  // it drops only the pages that a range covers whole
    const std::size_t begin = extent.offset / page_size() * page_size();
    const std::size_t end = round_up(extent.offset + extent.bytes, page_size());
    posix_fadvise(file_.get(), static_cast<off_t>(begin), static_cast<off_t>(end - begin),
                  POSIX_FADV_DONTNEED);
  }
}

bool FileRows::read_direct(Extent extent, std::byte* to) const {
  const std::size_t page = page_size();
  const std::size_t lead = extent.offset % page;
  const std::size_t bytes = round_up(lead + extent.bytes, page);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(bytes + page);
  std::byte* aligned = buffer.get() + -reinterpret_cast<std::uintptr_t>(buffer.get()) % page;
  const std::size_t got = read_some(direct_.get(), {extent.offset - lead, bytes}, aligned, 0);
  if (got == kRefused) return false;
  if (got < lead + extent.bytes) fail_as_shrunk();
  std::memcpy(to, aligned + lead, extent.bytes);
  return true;
}

// Reads up to the file's end. kRefused if this way of reading is not supported.
std::size_t FileRows::read_some(int file, Extent extent, std::byte* to, int flags) const {
  const bool special = flags != 0 || file != file_.get();
  std::size_t done = 0;
  while (done < extent.bytes && extent.offset + done < size_) {
    const iovec rest{to + done, extent.bytes - done};
    const ssize_t got = preadv2(file, &rest, 1, static_cast<off_t>(extent.offset + done), flags);
    if (got == 0) break;
    if (got > 0) {
      done += to_size(got);
    } else if (special && (errno == EOPNOTSUPP || errno == EINVAL || errno == ENOSYS)) {
      return kRefused;
    } else if (errno != EINTR) {
      fail(concat("cannot be read: ", std::generic_category().message(errno), "."));
    }
  }
  return done;
}

// False for a moment after each change that leaves the array's shape and place as they were.
bool FileRows::is_unchanged() const {
  timespec tick{};
  clock_gettime(CLOCK_REALTIME_COARSE, &tick);
  struct stat status{};
  if (fstat(file_.get(), &status) != 0) {
    fail(concat("cannot be read: ", std::generic_category().message(errno), "."));
  }
  if (to_size(status.st_size) < size_) fail_as_shrunk();
  const std::int64_t stamp = to_nanoseconds(status.st_ctim);
  if (stamp == stamp_) return true;
  std::string header(options_.header.size(), '\0');
  read_extent({0, header.size()}, reinterpret_cast<std::byte*>(header.data()));
  if (header != options_.header)
    fail("was overwritten with another array while in use. Open it again.");
  // Until the clock ticks, a further change may get the same stamp. One far ahead is another
  // clock's.
  const std::int64_t lead = stamp - to_nanoseconds(tick);
  if (lead < 0 || lead > kSecond) stamp_ = stamp;
  return false;
}

void FileRows::fail(const std::string& problem) const {
  throw FileError(options_.operation, concat(options_.name, " ", problem));
}

void FileRows::fail_as_shrunk() const {
  fail(concat("has shrunk while in use; its array needs ", size_,
              " bytes. Write new versions under another name, and rename them."));
}

}  // namespace forebay::detail
