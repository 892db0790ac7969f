#include "ops/image/image_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/text.hpp"
#include "ops/file_reader.hpp"

namespace forebay::detail {
namespace {

BadImage unreadable_image(int code) {
  return BadImage(concat("cannot be read: ", std::generic_category().message(code), "."), code);
}

}  // namespace

void ImageFiles::read(std::int64_t index, ByteBuffer& to) const {
  std::string path = prefix;
  path += names.substr(bounds[index], bounds[index + 1] - bounds[index]);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) throw unreadable_image(errno);
  if (!S_ISREG(status.st_mode)) throw BadImage("is not a regular file. Leave it out.");
  if (status.st_size == 0) throw BadImage("is empty. Replace or remove it.");
  if (status.st_size > kMaxBytes) {
    throw BadImage(concat("has ", format_size(status.st_size), ", and the limit is ",
                          format_size(kMaxBytes), ". Scale it down, or remove it."));
  }
  fcntl(file.get(), F_SETFL, 0);

  const auto size = static_cast<std::size_t>(status.st_size);
  const FileReader reader(
      std::move(file), size,
      page_cache ? FileReader::Method::kCached : FileReader::Method::kDropBehind);
  try {
    if (!reader.read(0, size, reinterpret_cast<std::byte*>(to.resize(size)))) {
      throw BadImage("shrank while it was read. Write files under another name, and rename them.");
    }
  } catch (const std::system_error& error) {
    throw unreadable_image(error.code().value());
  }
}

}  // namespace forebay::detail
