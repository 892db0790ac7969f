// Gathering rows of memory, with each processor's kernels.
#include <sys/mman.h>

#include <cstring>
#include <numeric>

#include "memory/pages.hpp"
#include "rows_support.hpp"

namespace forebay::detail {
namespace {

class Gather : public testing::TestWithParam<Processor> {
 protected:
  void SetUp() override {
    kernels = kernels_for(GetParam());
    if (kernels == nullptr) kernels = &best_kernels();
  }

  void TearDown() override {
    if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
  }

  // Whole pages that cost nothing until touched, between two that fault.
  std::byte* fenced(std::size_t bytes) {
    const std::size_t size = bytes + 2 * page_size();
    void* data = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    mapping_ = {static_cast<std::byte*>(data), size};
    mprotect(&mapping_[page_size()], bytes, PROT_READ | PROT_WRITE);
    return &mapping_[page_size()];
  }

  [[nodiscard]] bool is_right(const ArrayView& view, const Ids& ids, std::size_t total = 0) const {
    return read_rows(MemoryRows("test", view, *kernels), ids, total) == naive_rows(view, ids);
  }

  const Kernels* kernels = nullptr;

 private:
  std::span<std::byte> mapping_;
};

TEST_P(Gather, RowsOfEveryWidthAreReadToTheirEdgesAndNoFurther) {
  constexpr std::int64_t kSize = 64 * kKiB;
  std::byte* memory = fenced(kSize);
  std::ranges::copy(noise(1, kSize), memory);
  std::vector<std::int64_t> widths(270);
  std::iota(widths.begin(), widths.end(), 1);
  widths.insert(widths.end(), {2047, 2048, 3072, 3073, 6143, 6144, 6145, 6208, 8192, 9217, 20'001});
  for (const std::int64_t width : widths) {
    std::mt19937_64 random(width);
    const std::int64_t rows = kSize / width;
    Ids ids = random_ids(random, width < 300 ? random() % 60 : 3, rows);
    ids.insert(ids.end(), {0, rows - 1});
    const DType dtype{.bytes = static_cast<std::size_t>(width)};
    for (const std::size_t total : {std::size_t{0}, kGiB}) {
      EXPECT_TRUE(is_right({memory, dtype, {rows}, {width}}, ids, total)) << width;
      EXPECT_TRUE(is_right({memory + kSize - width, dtype, {rows}, {-width}}, ids, total)) << width;
    }
  }
}

TEST_P(Gather, PiecesOfALargeGatherMayStartAnywhereAndBeEmpty) {
  const Bytes memory = noise(2, 64 * kKiB);
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (const std::int64_t width : {4, 64, 128, 129, 400, 1024}) {
    const ArrayView view{memory.data(), {}, {64, width}, {width, 1}};
    const MemoryRows rows("test", view, *kernels);
    const Ids ids = random_ids(random, 50, 64);
    const Bytes expected = naive_rows(view, ids);
    for (std::size_t skew = 0; skew < 64; ++skew) {
      Bytes out(skew + expected.size());
      const std::size_t cut = skew % (ids.size() + 1);
      rows.read(RowIds(ids).subspan(cut), out.data() + skew + cut * width, kGiB);
      rows.read(RowIds(ids).first(cut), out.data() + skew, kGiB);
      ASSERT_EQ(std::memcmp(&out[skew], expected.data(), expected.size()), 0)
          << width << ' ' << skew;
    }
  }
}

TEST_P(Gather, AnyStridesAndByteOrderComeOutRowMajorAndNative) {
  using enum DType::Kind;
  constexpr DType kTypes[] = {{kUInt, 1},    {kInt, 2},    {kFloat, 4},    {kFloat, 8},
                              {kComplex, 8}, {kOpaque, 3}, {kComplex, 16}, {kFloat, 16}};
  const Bytes memory = noise(3, 4 * kMiB);
  for (std::uint64_t seed = 0; seed < 1500; ++seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](std::uint64_t end) { return static_cast<std::int64_t>(random() % end); };
    ArrayView view{&memory[2 * kMiB + seed % 8], kTypes[below(8)], Shape(1 + below(4))};
    view.byte_swapped = below(3) == 0;
    view.strides.resize(view.shape.size());
    std::vector<std::size_t> axes(view.shape.size());
    std::iota(axes.rbegin(), axes.rend(), 0);
    if (below(2) == 0) std::ranges::shuffle(axes, random);
    auto step = static_cast<std::int64_t>(view.dtype.bytes);
    for (const std::size_t axis : axes) {
      view.shape[axis] = 1 + below(axes.size() > 2 ? 7 : 40);
      const std::int64_t scale = below(2) == 0 ? 1 : below(5) - 2;  // flips, broadcasts and gaps
      view.strides[axis] = step * scale;
      step *= view.shape[axis] * std::max<std::int64_t>(1, std::abs(scale));
    }
    ASSERT_TRUE(is_right(view, random_ids(random, below(12), view.shape[0]))) << seed;
  }
}

TEST_P(Gather, WindowsMayOverlap) {
  const Bytes tokens = noise(4, 4000);
  EXPECT_TRUE(is_right({tokens.data(), {.bytes = 2}, {976, 1025}, {2, 2}}, {975, 0, 1, 500, 500}));
}

TEST_P(Gather, AStridedRowOfManyTilesIsWhole) {
  const Bytes memory = noise(5, sizeof(double) * 2 * 300 * 300);
  EXPECT_TRUE(is_right({memory.data(), {.bytes = 8}, {2, 300, 300}, {720'000, 8, 2400}}, {1, 0}));
}

TEST_P(Gather, EmptyRowsReadNothing) {
  EXPECT_TRUE(is_right({nullptr, {.bytes = 4}, {5, 0}, {0, 4}}, {4, 0}));
  EXPECT_TRUE(is_right({nullptr, {.bytes = 4}, {5, 0, 3}, {0, 4, 8}, true}, {4, 0}));
  EXPECT_THROW(MemoryRows("test", {nullptr, {}, {}}), InvalidArgument);
}

TEST_P(Gather, RowsPastFourGibibytesAreFound) {
  constexpr std::int64_t kSize = 4 * kGiB + kMiB;
  std::byte* memory = fenced(kSize);
  const Ids offsets{kSize - 8192, 0x8000'0000L, 0x8000'0000L - 4096, 0x1'0000'0000L, 0};
  for (const auto offset : offsets) std::ranges::copy(noise(offset, 4096), memory + offset);
  for (const std::int64_t width : {1, 8, 64, 4096}) {
    Ids ids = offsets;
    for (auto& id : ids) id /= width;
    ArrayView view{memory, {}, {kSize / width, width}, {width, 1}};
    EXPECT_TRUE(is_right(view, ids)) << width;
    EXPECT_TRUE(is_right(view, ids, kGiB)) << width;
    view.data = memory + width - 1;
    view.strides[1] = -1;
    EXPECT_TRUE(is_right(view, ids)) << width;
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Gather,
                         testing::Values(Processor::kAny, Processor::kAvx2,
                                         Processor::kAvx2Streaming));

}  // namespace
}  // namespace forebay::detail
