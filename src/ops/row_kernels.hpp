// The gathers in Kernels, which says what each does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace forebay::detail {

void gather_rows_portable(std::byte* to, const std::byte* from, std::ptrdiff_t step,
                          std::size_t width, std::span<const std::int64_t> ids);

#ifdef __x86_64__
void gather_rows_avx2(std::byte* to, const std::byte* from, std::ptrdiff_t step, std::size_t width,
                      std::span<const std::int64_t> ids);
void stream_rows_avx2(std::byte* to, const std::byte* from, std::ptrdiff_t step, std::size_t width,
                      std::span<const std::int64_t> ids);
#endif

}  // namespace forebay::detail
