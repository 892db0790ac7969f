#pragma once

#include <cstddef>

#include "core/descriptor.hpp"

namespace forebay::detail {

std::size_t page_size();

// Sizes are whole pages. On failure these give null, or no descriptor, and set errno.

// Fresh private pages, huge where they fit whole: faulting those in is several times faster.
std::byte* map_pages(std::size_t size);

// Memory that other processes can map. It has no name, so takes no room in /dev/shm, and goes with
// its last descriptor or mapping however the processes end.
Descriptor create_shared_pages(std::size_t size);
std::byte* map_shared_pages(const Descriptor& file, std::size_t size);

// Faults all of a shared mapping in. Pages that are `fresh` become huge ones where the kernel can,
// which makes each later mapping of them nearly free.
void populate_shared_pages(std::byte* data, std::size_t size, bool fresh);

// Turns a shared mapping into a private one with the same address and contents. With its `file`,
// which nobody may write afterwards, nothing is copied. It stays shared if memory has run out.
void make_pages_private(std::byte* data, std::size_t size, const Descriptor* file);

}  // namespace forebay::detail
