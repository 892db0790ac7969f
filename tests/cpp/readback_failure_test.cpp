// Arrays on their way from the stand-in GPU, under full memory, graph capture and faults.
#include <thread>

#include "readback_support.hpp"

namespace forebay::detail {
namespace {

using DownloadTrouble = WithDownloader;

TEST_F(DownloadTrouble, AFullDeviceIsReadInPlace) {
  const Bytes bytes = noise(1, kBig);
  const Source source = on_device(bytes, nullptr);
  standin_set_device_memory(kBig);
  const auto started = downloader().start({&source, 1}, nullptr, {});
  EXPECT_TRUE(started.in_place);
  EXPECT_TRUE(brings(started.download, {bytes}));
}

TEST_F(DownloadTrouble, AResultTooBigForTheHostFailsAlone) {
  runtime = std::make_unique<Runtime>(ResourceLimits{.memory = 2 * kBig}, kGiB);
  const Pending big = start({on_device(noise(1, 3 * kBig), nullptr)}, nullptr);
  const Pending small = start({on_device(noise(2, 8), nullptr)}, nullptr);
  EXPECT_TRUE(mentions(message_of<OutOfMemory>([&] { brings(big, {}); }), "in parts"));
  EXPECT_TRUE(brings(small, {noise(2, 8)}));
}

TEST_F(DownloadTrouble, ACapturingStreamIsRefusedAndItsGraphSurvives) {
  Stream capturing = new_stream(0, CU_STREAM_DEFAULT);
  Stream other = new_stream();
  const Bytes bytes = noise(1, kBig);
  const Source source = on_device(bytes, capturing);
  const Source unrelated = on_device(bytes, other);
  auto* handle = static_cast<CUstream>(capturing);
  EXPECT_EQ(cuStreamBeginCapture(handle, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  for (Stream refused : {capturing, Stream{}}) {
    EXPECT_TRUE(mentions(message_of<Error>([&] { start({source}, refused); }), "capturing"));
    EXPECT_THROW(downloader().prepare(refused, {}), Error);
  }
  std::thread([&] { EXPECT_TRUE(brings(start({unrelated}, other), {bytes})); }).join();
  CUgraph graph = nullptr;
  EXPECT_EQ(cuStreamEndCapture(handle, &graph), CUDA_SUCCESS);
  EXPECT_TRUE(brings(start({source}, capturing), {bytes}));
}

TEST_F(DownloadTrouble, AFaultWakesEveryWaiterAndRefusesLaterCalls) {
  Stream stream = new_stream();
  const Source source = on_device(noise(1, 4), stream);
  standin_gate(stream);
  std::vector<Pending> downloads(Downloader::kMaxPending);
  for (Pending& download : downloads) download = start({source}, stream);
  std::jthread blocked([&] { EXPECT_THROW(start({source}, stream), DeviceError); });
  standin_fail("cuEventQuery", CUDA_ERROR_ILLEGAL_ADDRESS, 3, 1);
  for (const Pending& download : {downloads.front(), downloads.back()}) {
    EXPECT_TRUE(mentions(message_of<DeviceError>([&] { brings(download, {}); }), "(700)"));
  }
  blocked.join();
  EXPECT_THROW(start({source}, nullptr), DeviceError);
}

TEST_F(DownloadTrouble, ASnapshotWithNoEventBehindItIsNeverReused) {
  Stream first = new_stream();
  Stream second = new_stream();
  const Source source = on_device(noise(1, 8), first);
  standin_fail("cuEventRecord", CUDA_ERROR_UNKNOWN, 0, 1);
  EXPECT_THROW(start({source}, first), DeviceError);
  EXPECT_TRUE(brings(start({on_device(noise(2, 8), second)}, second), {noise(2, 8)}));
}

TEST_F(DownloadTrouble, ACopyWhoseEventFailedKeepsItsBlockUntilItEnds) {
  const Source source = on_device(noise(1, 8), nullptr);
  standin_fail("cuEventRecord", CUDA_ERROR_UNKNOWN, 1, 1);
  EXPECT_THROW(brings(start({source}, nullptr), {}), DeviceError);
  runtime.reset();  // unpinning a block with a copy pending would be a violation
}

TEST_F(DownloadTrouble, StoppingEndsWhatAPausedStreamStillOwes) {
  Stream stream = new_stream();
  const Source source = on_device(noise(1, 8), stream);
  const auto gate = standin_gate(stream);
  const Pending download = start({source}, stream);
  runtime.reset();
  EXPECT_THROW(brings(download, {}), Closed);
  standin_open(gate);
}

class DownloadFaults : public WithDownloader, public testing::WithParamInterface<CUresult> {};

TEST_P(DownloadFaults, AtAnyDriverCallNeverHangOrDeliverWrongBytes) {
  // The small leaf alone goes through a pinned block, and both through the ring.
  const std::vector<Bytes> leaves{noise(1, 100), noise(2, 40 * kKiB), noise(3, 26 * kKiB)};
  const std::vector sources{on_device(leaves[0], nullptr), on_device(leaves[1], nullptr, true),
                            on_device(leaves[2], nullptr)};
  const auto run = [&] {
    std::vector<std::pair<Pending, std::ptrdiff_t>> downloads;
    for (const std::ptrdiff_t count : {1, 3, 1}) {
      message_of<DeviceError>([&] {
        downloads.emplace_back(start({sources.begin(), sources.begin() + count}, nullptr), count);
      });
    }
    standin_drain();
    for (const auto& [download, count] : downloads) {
      const std::vector expected(leaves.begin(), leaves.begin() + count);
      const Pending& pending = download;
      message_of<DeviceError>([&] { EXPECT_TRUE(brings(pending, expected)); });
    }
  };
  int skip = 0;
  for (; !HasFailure(); ++skip) {
    SCOPED_TRACE(skip);
    restart(200 * kKiB);
    standin_reset();
    standin_fail("*", GetParam(), skip, 1);
    // A thread of its own, since the call that restores a context may be the one to fail.
    std::thread([&] { EXPECT_NO_THROW(run()); }).join();
    runtime.reset();
    EXPECT_EQ(take_violations(), "");
    if (standin_count("calls") <= static_cast<std::uint64_t>(skip)) break;
  }
  EXPECT_GT(skip, 50);
}

INSTANTIATE_TEST_SUITE_P(DownloadTrouble, DownloadFaults,
                         testing::Values(CUDA_ERROR_UNKNOWN, CUDA_ERROR_ILLEGAL_ADDRESS),
                         [](const auto& fault) { return fault.index == 0 ? "Once" : "Sticky"; });

}  // namespace
}  // namespace forebay::detail
