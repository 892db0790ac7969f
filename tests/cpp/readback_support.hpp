// A fixture for tests of the downloader.
#pragma once

#include "readback/downloader.hpp"
#include "support.hpp"

namespace forebay::detail {

class WithDownloader : public WithRuntime {
 protected:
  using Source = Downloader::Source;
  using Pending = std::shared_ptr<Download>;

  [[nodiscard]] Downloader& downloader(int device = 0) const {
    return runtime->service<Downloader>(device);
  }

  // Device memory that holds these bytes from this point of the stream.
  Source on_device(const Bytes& bytes, Stream stream, bool stays = false, int device = 0) {
    if (bytes.empty()) return {};
    const auto address = reinterpret_cast<DeviceAddress>(device_memory(bytes.size(), device));
    EXPECT_EQ(cuMemcpyHtoDAsync(address, bytes.data(), bytes.size(), static_cast<CUstream>(stream)),
              CUDA_SUCCESS);
    return {address, bytes.size(), stays};
  }

  static void overwrite(const Source& source, Stream stream, std::uint8_t value = 0xEE) {
    standin_fill(stream, source.address, source.bytes, value);
  }

  Pending start(const std::vector<Source>& sources, Stream stream, int device = 0) {
    return downloader(device).start(sources, stream, Wait(kTimeout)).download;
  }

  // Throws what the download does.
  static bool brings(const Pending& download, const std::vector<Bytes>& expected) {
    if (!download->await("test", Wait(kTimeout))) return false;
    return std::ranges::equal(download->places(), expected,
                              [](const auto& place, const auto& bytes) {
                                return holds({.data = place.data, .bytes = place.bytes}, bytes);
                              });
  }
};

}  // namespace forebay::detail
