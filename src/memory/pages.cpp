#include "memory/pages.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include "core/layout.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;

// Newer than some C libraries. A kernel that lacks them answers EINVAL, which costs only speed.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

std::byte* map_aligned(std::size_t size, int protection) {
  const std::size_t slack = size >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, size + slack, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* data = static_cast<std::byte*>(mapped);
  if (slack == 0) return data;
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t lead = round_up(address, kHugePage) - address;
  if (lead > 0) munmap(data, lead);
  munmap(data + lead + size, slack - lead);
  return data + lead;
}

void prefer_huge_pages(std::byte* data, std::size_t size) {
  if (data != nullptr && size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
}

}  // namespace

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

std::byte* map_pages(std::size_t size) {
  std::byte* data = map_aligned(size, PROT_READ | PROT_WRITE);
  prefer_huge_pages(data, size);
  return data;
}

Descriptor create_shared_pages(std::size_t size) {
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    errno = EFBIG;  // ftruncate would raise SIGXFSZ
    return Descriptor();
  }
  Descriptor file(memfd_create("forebay", MFD_CLOEXEC));
  if (file && ftruncate(file.get(), static_cast<off_t>(size)) != 0) return Descriptor();
  return file;
}

std::byte* map_shared_pages(const Descriptor& file, std::size_t size) {
  std::byte* data = map_aligned(size, PROT_NONE);
  if (data == nullptr) return nullptr;
  if (mmap(data, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) != data) {
    munmap(data, size);
    return nullptr;
  }
  prefer_huge_pages(data, size);
  return data;
}

void populate_shared_pages(std::byte* data, std::size_t size, bool fresh) {
  const std::size_t huge = size / kHugePage * kHugePage;
  if (fresh && huge > 0) {
    // Most systems give shared memory no huge pages unasked, and collapse no range that is empty.
    for (std::size_t at = 0; at < huge; at += kHugePage) data[at] = {};
    madvise(data, huge, kCollapse);
  }
  madvise(data, size, fresh ? kPopulateWrite : kPopulateRead);  // reading maps many pages at a time
}

void make_pages_private(std::byte* data, std::size_t size, const Descriptor* file) {
  constexpr int kMove = MREMAP_MAYMOVE | MREMAP_FIXED;
  // Mapped elsewhere first, since a fixed mapping that fails may leave a hole.
  void* mapped = file == nullptr
                     ? MAP_FAILED
                     : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file->get(), 0);
  if (mapped != MAP_FAILED) {
    if (mremap(mapped, size, size, kMove, data) != data) munmap(mapped, size);
    return;
  }
  std::byte* copy = map_pages(size);
  if (copy == nullptr) return;
  // Another thread's writes would be lost, so each piece moves just after it is seen unchanged.
  constexpr int kAttempts = 100;
  for (std::size_t at = 0; at < size; at += kHugePage) {
    const std::size_t bytes = std::min(kHugePage, size - at);
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      std::memcpy(copy + at, data + at, bytes);
      if (std::memcmp(copy + at, data + at, bytes) == 0) break;
    }
    if (mremap(copy + at, bytes, bytes, kMove, data + at) != data + at) munmap(copy + at, bytes);
  }
}

}  // namespace forebay::detail
