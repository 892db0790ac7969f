// Encoded samples in files and in ranges of them.
#include "ops/byte_source.hpp"

#include <unistd.h>

#include <array>
#include <fstream>

#include "support.hpp"

namespace forebay::detail {
namespace {

// File 0 has ten digits, and file 1 is not there.
class ByteSources : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { std::ofstream(files.prefix + "a") << "0123456789"; }
  void TearDown() override { unlink((files.prefix + "a").c_str()); }

  static std::string text_of(const ByteSource& source, std::int64_t index) {
    ByteBuffer buffer;
    try {
      const ByteView bytes = source.read(index, buffer);
      return {bytes.begin(), bytes.end()};
    } catch (const BadSample& error) {
      return error.what();
    }
  }

  static constexpr std::array<std::int64_t, 3> kBounds{0, 1, 2};
  const FileList files{testing::TempDir() + "forebay-bytes-" + std::to_string(getpid()), "ab",
                       kBounds, GetParam()};
};

TEST_P(ByteSources, AFileIsReadWhole) {
  EXPECT_EQ(text_of(FileBytes(files), 0), "0123456789");
  EXPECT_TRUE(mentions(text_of(FileBytes(files), 1), "cannot be read"));
}

TEST_P(ByteSources, ARangeIsReadOnlyIfItLiesInItsFile) {
  const std::vector<FileRangeBytes::Range> ranges{{0, 3, 4},          {0, 9, 1}, {0, 9, 2},
                                                  {0, UINT64_MAX, 2}, {0, 4, 0}, {1, 0, 1}};
  const FileRangeBytes source(files, ranges);
  EXPECT_EQ(text_of(source, 0), "3456");
  EXPECT_EQ(text_of(source, 1), "9");
  EXPECT_TRUE(mentions(text_of(source, 2), "ends past its file"));
  EXPECT_TRUE(mentions(text_of(source, 3), "ends past its file"));
  EXPECT_TRUE(mentions(text_of(source, 4), "is empty"));
  EXPECT_TRUE(mentions(text_of(source, 5), "cannot be read"));
}

INSTANTIATE_TEST_SUITE_P(ThroughThePageCache, ByteSources, testing::Bool());

}  // namespace
}  // namespace forebay::detail
