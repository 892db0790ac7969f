// Reading rows of a file in each way, whatever happens to the file.
#include "ops/file_rows.hpp"

#include <fcntl.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "core/layout.hpp"
#include "rows_support.hpp"

namespace forebay::detail {
namespace {

using Method = FileRows::Method;

class Files : public testing::TestWithParam<Method> {
 protected:
  void SetUp() override {
    std::string path = testing::TempDir() + "forebay-XXXXXX";
    file = Descriptor(mkstemp(path.data()));
    ASSERT_TRUE(file);
    unlink(path.c_str());
  }

  void write(std::size_t offset, const void* from, std::size_t bytes) const {
    ASSERT_EQ(pwrite(file.get(), from, bytes, static_cast<off_t>(offset)), bytes);
  }

  void cut(std::size_t size) const {
    ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(size)), 0);
  }

  [[nodiscard]] FileRows open(ArrayView layout, bool fortran_order = false) const {
    let_the_clock_tick();
    layout.data = nullptr;
    layout.strides.clear();
    return {Descriptor(dup(file.get())),
            {"test", "rows.npy", header, std::move(layout), fortran_order, GetParam()}};
  }

  // Fills the file with an array, which `view` then shows in memory.
  [[nodiscard]] FileRows save(DType dtype, const Shape& shape, bool fortran_order = false,
                              bool byte_swapped = false) {
    data = noise(shape.size(), dense_bytes("test", dtype, shape));
    view = {data.data(), dtype, shape, Shape(shape.size()), byte_swapped};
    auto step = static_cast<std::int64_t>(dtype.bytes);
    for (std::size_t i = 0; i < shape.size(); ++i) {
      const std::size_t axis = fortran_order ? i : shape.size() - 1 - i;
      view.strides[axis] = std::exchange(step, step * shape[axis]);
    }
    cut(0);
    write(0, header.data(), header.size());
    if (!data.empty()) write(header.size(), data.data(), data.size());
    return open(view, fortran_order);
  }

  // Until then, a write might leave the file's times as they are.
  void let_the_clock_tick() const {
    struct stat status{};
    fstat(file.get(), &status);
    ASSERT_TRUE(eventually([&] {
      timespec now{};
      clock_gettime(CLOCK_REALTIME_COARSE, &now);
      return std::tie(now.tv_sec, now.tv_nsec) >
             std::tie(status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    }));
  }

  static std::string failure_of(const Rows& rows, const Ids& ids) {
    return message_of<FileError>([&] { read_rows(rows, ids); });
  }

  Descriptor file;
  std::string header = std::string(128, 'h');
  Bytes data;
  ArrayView view;
};

TEST_P(Files, EitherOrderOfAxesAndOfBytesComesOutRowMajorAndNative) {
  using enum DType::Kind;
  constexpr DType kTypes[] = {{kUInt, 1}, {kInt, 2}, {kFloat, 8}, {kComplex, 8}, {kOpaque, 3}};
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    Shape shape(1 + random() % 3);
    for (auto& extent : shape) extent = static_cast<std::int64_t>(random() % 5);
    shape[0] = 1 + static_cast<std::int64_t>(random() % 5000);
    const FileRows rows = save(kTypes[seed % 5], shape, seed % 2 == 0, seed % 4 < 2);
    Ids ids = random_ids(random, random() % (seed % 2 == 0 ? 8 : 150), shape[0]);
    ids.insert(ids.end(), {shape[0] - 1, 0, 0});
    ASSERT_TRUE(read_rows(rows, ids) == naive_rows(view, ids)) << seed;
  }
}

TEST_P(Files, RowsLongerThanOneReadAreWhole) {
  const FileRows rows = save({.bytes = 4 * kMiB + 4097}, {2});
  EXPECT_TRUE(read_rows(rows, {0, 1}) == data);
}

TEST_P(Files, RowsPastFourGibibytesAreFound) {
  constexpr std::int64_t kRows = 5'000'000;
  const Ids ids{kRows - 1, 0x1'0000'0000L / 1000, 0x8000'0000L / 1000};
  data = noise(1, 3000);
  write(0, header.data(), header.size());
  for (std::size_t i = 0; i < 3; ++i) write(header.size() + ids[i] * 1000, &data[i * 1000], 1000);
  EXPECT_TRUE(read_rows(open({nullptr, {}, {kRows, 1000}}), ids) == data);
}

TEST_P(Files, OneThatShrinksIsReportedByNameWhereverTheCutFalls) {
  for (const bool fortran_order : {false, true}) {
    for (const std::size_t size : {20'127, 16'390, 16'384, 5000, 128, 0}) {
      const FileRows rows = save({.bytes = 4}, {1000, 5}, fortran_order);
      ASSERT_TRUE(read_rows(rows, {999}) == naive_rows(view, {999}));
      cut(size);
      for (const Ids& ids : {Ids{999}, Ids{0, 815, 244}}) {
        EXPECT_TRUE(mentions(failure_of(rows, ids), "test: rows.npy has shrunk")) << size;
      }
    }
  }
}

TEST_P(Files, AnotherArrayInItsPlaceIsRefusedEveryTime) {
  const FileRows rows = save({.bytes = 4}, {100, 5});
  read_rows(rows, {1});
  write(100, "x", 1);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(mentions(failure_of(rows, {1}), "was overwritten"));
}

TEST_P(Files, NewValuesOfTheSameShapeAreRefused) {
  const FileRows rows = save({.bytes = 4}, {100, 5});
  read_rows(rows, {1});
  std::ranges::copy(noise(9, data.size()), data.begin());
  write(header.size(), data.data(), data.size());
  EXPECT_TRUE(mentions(failure_of(rows, {1, 99}), "was overwritten"));
}

TEST_P(Files, AnotherHeaderIsRefusedEvenIfTheTimeIsPutBack) {
  const FileRows rows = save({.bytes = 4}, {100, 5});
  read_rows(rows, {1});
  struct stat before{};
  fstat(file.get(), &before);
  write(100, "x", 1);
  const timespec times[] = {before.st_atim, before.st_mtim};
  ASSERT_EQ(futimens(file.get(), times), 0);
  EXPECT_TRUE(mentions(failure_of(rows, {1}), "was overwritten"));
}

// The rest of the page at a cut reads as zeros, and the file may be whole again a moment later.
TEST_P(Files, OneThatIsSavedOverWhileItIsReadGivesTheOldRowsOrAnError) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const FileRows rows = save({.bytes = 4}, {100, 8});
    std::mt19937_64 random(seed);
    const Ids ids = random_ids(random, GetParam() == Method::kMapped ? 2000 : 30, 100);
    const Bytes expected = naive_rows(view, ids);
    const Bytes other = noise(100 + seed, data.size());
    std::atomic<bool> is_reading = false;
    const std::jthread writer([&] {
      is_reading.wait(false);
      if (seed % 2 == 0) cut(header.size());
      write(header.size(), other.data(), other.size());
    });
    message_of<FileError>([&] {
      do {
        is_reading = true;
        is_reading.notify_one();
      } while (read_rows(rows, ids) == expected);
      ADD_FAILURE() << "wrong rows with seed " << seed;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Methods, Files,
                         testing::Values(Method::kMapped, Method::kCached, Method::kDropBehind,
                                         Method::kDirect, Method::kEvict));

}  // namespace
}  // namespace forebay::detail
