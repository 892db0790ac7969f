#include "ops/byte_source.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "core/text.hpp"
#include "ops/file_reader.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kMaxSampleBytes = std::size_t{1} << 30U;

BadSample unreadable_sample(int code) {
  return BadSample(concat("cannot be read: ", std::generic_category().message(code), "."), code);
}

struct OpenFile {
  Descriptor descriptor;
  std::size_t size;
  bool page_cache;
};

OpenFile open_listed(const FileList& files, std::int64_t index) {
  std::string path = files.prefix;
  path += files.names.substr(files.bounds[index], files.bounds[index + 1] - files.bounds[index]);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) throw unreadable_sample(errno);
  if (!S_ISREG(status.st_mode)) throw BadSample("is not a regular file. Leave it out.");
  fcntl(file.get(), F_SETFL, 0);
  return {std::move(file), static_cast<std::size_t>(status.st_size), files.page_cache};
}

ByteView read_range(OpenFile file, std::size_t offset, std::size_t bytes, ByteBuffer& buffer) {
  if (bytes == 0) throw BadSample("is empty. Replace or remove it.");
  if (bytes > kMaxSampleBytes) {
    throw BadSample(concat("has ", format_size(bytes), ", and the limit is ",
                           format_size(kMaxSampleBytes), ". Scale it down, or remove it."));
  }
  const FileReader reader(
      std::move(file.descriptor), file.size,
      file.page_cache ? FileReader::Method::kCached : FileReader::Method::kDropBehind);
  try {
    if (!reader.read(offset, bytes, reinterpret_cast<std::byte*>(buffer.resize(bytes)))) {
      throw BadSample("shrank while it was read. Write files under another name, and rename them.");
    }
  } catch (const std::system_error& error) {
    throw unreadable_sample(error.code().value());
  }
  return buffer.bytes();
}

}  // namespace

ByteView FileBytes::read(std::int64_t index, ByteBuffer& buffer) const {
  OpenFile file = open_listed(files_, index);
  const std::size_t size = file.size;
  return read_range(std::move(file), 0, size, buffer);
}

ByteView FileRangeBytes::read(std::int64_t index, ByteBuffer& buffer) const {
  const Range& range = ranges_[index];
  OpenFile file = open_listed(files_, range.file);
  if (range.offset > file.size || range.bytes > file.size - range.offset) {
    throw BadSample(concat("ends past its file, which has ", file.size,
                           " bytes. The file is truncated, or its index is out of date."));
  }
  return read_range(std::move(file), range.offset, range.bytes, buffer);
}

}  // namespace forebay::detail
