#include "ops/file_reader.hpp"

#include <fcntl.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "core/layout.hpp"
#include "memory/pages.hpp"

namespace forebay::detail {
namespace {

constexpr int kDontCache = 0x80;  // RWF_DONTCACHE, since Linux 6.14
constexpr std::size_t kRefused = SIZE_MAX;
constexpr std::size_t kLargestRead = std::size_t{4} << 20U;

}  // namespace

FileReader::FileReader(Descriptor file, std::size_t size, Method method)
    : file_(std::move(file)), size_(size), method_(method) {
  if (!bypasses_cache()) return;
  posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);
  const std::string itself = "/proc/self/fd/" + std::to_string(file_.get());
  direct_ = Descriptor(open(itself.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC));
}

bool FileReader::read(std::size_t offset, std::size_t bytes, std::byte* to) const {
  for (std::size_t at = 0; at < bytes; at += kLargestRead) {
    const std::size_t piece = std::min(kLargestRead, bytes - at);
    if (read_piece(offset + at, piece, to + at) != piece) return false;
  }
  return true;
}

std::size_t FileReader::read_piece(std::size_t offset, std::size_t bytes, std::byte* to) const {
  if (method_ == Method::kDropBehind) {
    const std::size_t got = read_some(file_.get(), offset, bytes, to, kDontCache);
    if (got != kRefused) return got;
    method_ = Method::kDirect;
  }
  if (method_ == Method::kDirect) {
    const std::size_t got = direct_ ? read_direct(offset, bytes, to) : kRefused;
    if (got != kRefused) return got;
    method_ = Method::kEvict;
  }
  const std::size_t got = read_some(file_.get(), offset, bytes, to, 0);
  if (method_ == Method::kEvict) {  // it drops only the pages that a range covers whole
    const std::size_t begin = offset / page_size() * page_size();
    const std::size_t end = round_up(offset + bytes, page_size());
    posix_fadvise(file_.get(), static_cast<off_t>(begin), static_cast<off_t>(end - begin),
                  POSIX_FADV_DONTNEED);
  }
  return got;
}

std::size_t FileReader::read_direct(std::size_t offset, std::size_t bytes, std::byte* to) const {
  const std::size_t page = page_size();
  const std::size_t lead = offset % page;
  const std::size_t whole = round_up(lead + bytes, page);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(whole + page);
  std::byte* aligned = buffer.get() + -reinterpret_cast<std::uintptr_t>(buffer.get()) % page;
  const std::size_t got = read_some(direct_.get(), offset - lead, whole, aligned, 0);
  if (got == kRefused) return kRefused;
  const std::size_t wanted = std::clamp(got, lead, lead + bytes) - lead;
  std::memcpy(to, aligned + lead, wanted);
  return wanted;
}

std::size_t FileReader::read_some(int file, std::size_t offset, std::size_t bytes, std::byte* to,
                                  int flags) const {
  const bool special = flags != 0 || file != file_.get();
  std::size_t done = 0;
  while (done < bytes && offset + done < size_) {
    const iovec rest{to + done, bytes - done};
    const ssize_t got = preadv2(file, &rest, 1, static_cast<off_t>(offset + done), flags);
    if (got == 0) break;
    if (got > 0) {
      done += static_cast<std::size_t>(got);
    } else if (special && (errno == EOPNOTSUPP || errno == EINVAL || errno == ENOSYS)) {
      return kRefused;
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category());
    }
  }
  return done;
}

}  // namespace forebay::detail
