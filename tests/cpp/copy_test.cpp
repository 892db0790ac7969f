// CopyJob against a copy that takes one element at a time.
#include "ops/copy.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "core/text.hpp"
#include "support.hpp"

namespace forebay::detail {
namespace {

// A view, and exactly the memory that it spans, so that a sanitizer sees any read past its end.
struct Sample {
  Sample(DType dtype, Shape shape, std::vector<std::int64_t> strides, bool swapped = false,
         std::size_t misalignment = 0)
      : view{nullptr, dtype, std::move(shape), std::move(strides), swapped} {
    std::int64_t below = 0;
    std::int64_t above = 0;
    for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
      const std::int64_t reach =
          std::max<std::int64_t>(view.shape[axis] - 1, 0) * view.strides[axis];
      (reach < 0 ? below : above) += std::abs(reach);
    }
    memory = noise(above, misalignment + below + above + dtype.bytes);
    view.data = memory.data() + misalignment + below;
  }
  Sample(Sample&&) = default;

  ArrayView view;
  Bytes memory;
};

void copy_naively(const ArrayView& view, std::size_t axis, const std::byte* from, std::byte*& to) {
  const std::size_t item = view.dtype.bytes;
  if (axis < view.shape.size()) {
    for (std::int64_t i = 0; i < view.shape[axis]; ++i) {
      copy_naively(view, axis + 1, from + i * view.strides[axis], to);
    }
    return;
  }
  std::memcpy(to, from, item);
  const std::size_t unit = view.dtype.kind == DType::Kind::kComplex ? item / 2 : item;
  for (std::size_t at = 0; view.byte_swapped && at < item; at += unit) {
    std::reverse(to + at, to + at + unit);
  }
  to += item;
}

// Copies the samples back to back, between guard bytes, with every set of kernels. Each report of
// progress must cover only bytes that are in place. Returns how many reports were made.
std::size_t check(const std::vector<Sample>& samples, std::size_t misalignment = 0) {
  static ThreadPool threads(3);
  constexpr std::size_t kGuard = 64;
  const std::size_t start = kGuard + misalignment;
  std::size_t total = 0;
  for (const Sample& sample : samples) total += dense_bytes("test", sample.view);
  const Bytes blank = noise(0, start + total + kGuard);
  Bytes expected = blank;
  std::byte* end = &expected[start];
  for (const Sample& sample : samples) {
    copy_naively(sample.view, 0, static_cast<const std::byte*>(sample.view.data), end);
  }

  std::size_t reports = 0;
  for (const auto processor : {Processor::kAny, Processor::kAvx2, Processor::kAvx2Streaming}) {
    const Kernels* kernels = kernels_for(processor);
    if (kernels == nullptr) continue;
    Bytes actual = blank;
    CopyJob job(*kernels);
    std::byte* to = &actual[start];
    for (const Sample& sample : samples) {
      job.add(to, sample.view);
      to += dense_bytes("test", sample.view);
    }
    std::vector<std::size_t> claims;
    bool honest = true;
    job.run(threads, [&](std::size_t bytes) {
      honest = honest && std::memcmp(actual.data(), expected.data(), start + bytes) == 0;
      claims.push_back(bytes);
    });
    const ArrayView& view = samples.front().view;
    SCOPED_TRACE(concat(kernels->name, ": shape ", format_shape(view.shape), ", strides ",
                        format_shape(view.strides), ", item ", view.dtype.bytes));
    EXPECT_EQ(std::memcmp(actual.data(), expected.data(), actual.size()), 0);
    EXPECT_TRUE(honest && std::ranges::is_sorted(claims) && claims.back() == total);
    reports = claims.size();
  }
  return reports;
}

template <class... Samples>
std::vector<Sample> all(Samples... samples) {
  std::vector<Sample> list;
  (list.push_back(std::move(samples)), ...);
  return list;
}

DType opaque(std::size_t bytes) { return {DType::Kind::kOpaque, bytes}; }

// Lays the axes out in any order, then flips, broadcasts, steps over or pads some.
Sample random_sample(std::mt19937& random, std::size_t item, Shape shape) {
  std::vector<std::size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (random() % 3 != 0) std::ranges::shuffle(order, random);
  std::vector<std::int64_t> strides(shape.size());
  auto span = static_cast<std::int64_t>(item);
  for (const std::size_t axis : order) {
    const auto twist = random() % 12;
    if (twist == 0) continue;
    if (twist == 1) span *= static_cast<std::int64_t>(2 + random() % 4);
    if (twist == 2) span += static_cast<std::int64_t>(1 + random() % 9);
    strides[axis] = twist == 3 || twist == 4 ? -span : span;
    span *= std::max<std::int64_t>(shape[axis], 1);
  }
  const bool complex = item >= 8 && random() % 2 == 0;
  const bool swapped = random() % 4 == 0;
  return {{complex ? DType::Kind::kComplex : DType::Kind::kUInt, item},
          std::move(shape),
          std::move(strides),
          swapped,
          random() % 17};
}

constexpr std::size_t kItems[] = {1, 2, 3, 4, 8, 16};

TEST(CopyJob, SmallViewsOfAnyLayoutArriveRowMajor) {
  constexpr std::int64_t kExtents[] = {0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 8, 16, 17, 33, 131};
  for (unsigned seed = 0; seed < 3000 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    Shape shape;
    for (std::int64_t count = 1; shape.size() < seed % 5 && count < 600; count *= shape.back()) {
      shape.push_back(kExtents[random() % std::size(kExtents)]);
    }
    const std::size_t item = kItems[random() % std::size(kItems)];
    check(all(random_sample(random, item, shape)), seed % 13);
  }
}

TEST(CopyJob, ViewsThatThreadsShareArriveRowMajor) {
  for (unsigned seed = 0; seed < 24 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    const std::size_t item = kItems[seed % std::size(kItems)];
    const auto count = static_cast<std::int64_t>((900 + random() % 600) * kKiB / item);
    const Shape shapes[] = {{count}, {count / 301, 301}, {2, 3, count / 6}, {5, count / 15, 3}};
    check(all(random_sample(random, item, shapes[seed / std::size(kItems)])), seed % 13);
  }
}

TEST(CopyJob, RowsTooLargeForTheCacheArriveAtAnyAlignment) {
  check(all(Sample(opaque(2053), {4200}, {2053}, false, 1),
            Sample(opaque(16), {3100, 129}, {-2071, 16}, false, 5),
            Sample(opaque(2049), {1100}, {2049})),
        3);
}

TEST(CopyJob, ProgressNeverClaimsBytesThatAreNotWritten) {
  // The first report falls inside the gapped rows, then inside the transposition.
  const auto lead = [] { return Sample(opaque(4096), {7700}, {0}); };
  EXPECT_GT(check(all(lead(), Sample(opaque(16), {300, 1000}, {16016, 16}))), 1U);
  EXPECT_GT(check(all(lead(), Sample(opaque(16), {1000, 2, 150}, {16, 2416000, 16000}))), 1U);
}

TEST(CopyJob, AViewWithoutStridesIsRowMajor) {
  const Bytes from = noise(1, 48);
  Bytes to(from.size());
  ThreadPool threads(0);
  CopyJob job;
  job.add(to.data(), {from.data(), dtype_of<std::int16_t>(), {2, 1, 3, 4}});
  job.run(threads);
  EXPECT_TRUE(to == from);
}

TEST(CopyJob, ARunArrivesWholeAtAnyDistanceWithinAPage) {
  constexpr std::size_t kApart = 8192;
  constexpr std::size_t kBytes = 5003;
  for (std::size_t distance = kApart - 40; distance < kApart + 40; ++distance) {
    Bytes memory = noise(distance, 2 * kApart);
    Bytes expected = memory;
    std::copy_n(expected.data(), kBytes, &expected[distance]);
    copy_run(&memory[distance], memory.data(), kBytes, kBytes);
    ASSERT_EQ(memory, expected) << distance;
  }
}

}  // namespace
}  // namespace forebay::detail
