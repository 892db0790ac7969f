#include "forebay/readback.hpp"

#include <tuple>
#include <utility>

#include "core/layout.hpp"
#include "core/text.hpp"
#include "forebay/error.hpp"
#include "ops/copy.hpp"
#include "readback/downloader.hpp"

namespace forebay {
namespace {

using detail::Download;
using detail::Downloader;

std::shared_ptr<Download> snapshot_on_host(const std::vector<ArrayView>& arrays,
                                           std::span<const std::size_t> sizes) {
  detail::Runtime& runtime = detail::Runtime::get();
  auto download = Download::create(sizes);
  const auto places = download->allocate(Downloader::kOperation, runtime.blocks());
  detail::CopyJob copy;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (sizes[i] > 0) copy.add(places[i].data, arrays[i]);
  }
  copy.run(runtime.threads());
  download->finish(nullptr);
  return download;
}

std::shared_ptr<Download> snapshot_on_gpu(const std::vector<ArrayView>& arrays,
                                          std::span<const std::size_t> sizes, int gpu,
                                          Stream stream) {
  std::vector<Downloader::Source> sources;
  sources.reserve(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (sizes[i] > 0 && !detail::is_dense(arrays[i])) {
      throw InvalidArgument(
          Downloader::kOperation,
          detail::concat("array ", i, ", of shape ", detail::format_shape(arrays[i].shape),
                         ", is strided or byte-swapped. Make it row-major on the GPU first."));
    }
    sources.push_back({reinterpret_cast<detail::DeviceAddress>(arrays[i].data), sizes[i]});
  }
  auto started = detail::Runtime::get().service<Downloader>(gpu).start(sources, stream, {});
  if (started.in_place) std::ignore = started.download->await(Downloader::kOperation, {});
  return std::move(started.download);
}

}  // namespace

struct Readback::State {
  std::vector<Array> arrays;  // without their addresses
  std::shared_ptr<Download> download;
};

Readback::Readback(const std::vector<ArrayView>& arrays, Device device, Stream stream)
    : state_(std::make_shared<State>()) {
  std::vector<std::size_t> sizes;
  for (const ArrayView& view : arrays) {
    sizes.push_back(detail::dense_bytes(Downloader::kOperation, view));
    state_->arrays.push_back({nullptr, view.dtype, view.shape, sizes.back()});
  }
  state_->download = device.is_cuda() ? snapshot_on_gpu(arrays, sizes, device.index(), stream)
                                      : snapshot_on_host(arrays, sizes);
}

bool Readback::ready() const { return state_->download->done(); }

Batch Readback::get(TimeLimit timeout) const {
  if (!state_->download->await(Downloader::kOperation, detail::Wait(timeout))) {
    throw Timeout(Downloader::kOperation, "the arrays did not arrive in time. Nothing was lost.");
  }
  const auto places = state_->download->places();
  std::vector<Array> arrays = state_->arrays;
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].data = places[i].data;
  return {std::move(arrays), state_->download};
}

}  // namespace forebay
