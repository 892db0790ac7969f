// Arrays on their way from the stand-in GPU, and from the CPU.
#include <array>
#include <thread>

#include "readback_support.hpp"

namespace forebay::detail {
namespace {

using Downloads = WithDownloader;

TEST_F(Downloads, BringTheValuesOfTheCallUnderAnySchedule) {
  Stream stream = new_stream();
  for (unsigned run = 0; run < 20; ++run) {
    run == 0 ? standin_schedule_late() : standin_schedule_random(run);
    const std::vector<Bytes> leaves{
        noise(run, 3), noise(1, kBig + run), {}, noise(2, kBig - 1), noise(run, 77)};
    std::vector<Source> sources;
    sources.reserve(leaves.size());
    for (const Bytes& leaf : leaves) sources.push_back(on_device(leaf, stream, leaf.size() == 77));
    const Pending download = start(sources, stream);
    for (const Source& source : sources) {
      if (source.bytes > 0 && !source.stays) overwrite(source, stream);
    }
    EXPECT_TRUE(brings(download, leaves)) << run;
  }
}

TEST_F(Downloads, OfSmallLeavesShareOneTransferAndKeepNoBlock) {
  std::vector<Bytes> leaves;
  std::vector<Source> sources;
  for (std::size_t i = 1; i <= 30; ++i) {
    sources.push_back(on_device(leaves.emplace_back(noise(i, i)), nullptr));
  }
  const Pending download = start(sources, nullptr);
  EXPECT_TRUE(brings(download, leaves));
  EXPECT_EQ(standin_count("cuMemcpyDtoHAsync"), 1U);
  EXPECT_EQ(runtime->memory_stats().idle_host_bytes, runtime->memory_stats().host_bytes);
}

TEST_F(Downloads, OfALargeLeafComeInPiecesAndLandInPageableMemory) {
  const Bytes bytes = noise(1, Downloader::kPieceBytes + 5);
  const Pending download = start({on_device(bytes, nullptr, true)}, nullptr);
  const auto staged_uploads = standin_count("pageable_copies");
  EXPECT_TRUE(brings(download, {bytes}));
  EXPECT_EQ(standin_count("cuMemcpyDtoHAsync"), 2U);
  EXPECT_EQ(standin_count("d2d_bytes"), 0U);
  EXPECT_EQ(standin_count("pageable_copies"), staged_uploads);
  EXPECT_FALSE(gpu().is_pinned(download->places()[0].data, 1));
}

TEST_F(Downloads, StayWithinAnyPinnedLimit) {
  const std::vector<Bytes> leaves{noise(1, 5 * kBig + 1), noise(2, 10)};
  const std::vector sources{on_device(leaves[0], nullptr), on_device(leaves[1], nullptr)};
  for (const std::size_t limit : {std::size_t{0}, 512 * kKiB}) {
    restart(limit);
    standin_reset();
    const auto leaked = standin_count("pinned_bytes");  // by earlier tests' faults
    EXPECT_TRUE(brings(start(sources, nullptr), leaves));
    EXPECT_LE(standin_count("peak_pinned_bytes") - leaked, limit);
    EXPECT_EQ(standin_count("pageable_copies") == 0, limit > 0);
  }
}

TEST_F(Downloads, SurviveADriverThatRefusesToPin) {
  const Bytes bytes = noise(1, 3 * kBig);
  const Source source = on_device(bytes, nullptr);
  for (const char* call : {"cuMemHostRegister", "cuMemHostAlloc"}) {
    restart();
    standin_fail(call, CUDA_ERROR_NOT_SUPPORTED, 0, -1);
    EXPECT_TRUE(brings(start({source}, nullptr), {bytes}));
  }
}

TEST_F(Downloads, AllocateNothingInSteadyState) {
  const std::vector<Bytes> leaves{noise(1, 4), noise(2, 2 * kBig)};
  const std::vector sources{on_device(leaves[0], nullptr), on_device(leaves[1], nullptr)};
  const auto allocations = [&] {
    return std::array{standin_count("cuMemAlloc"), standin_count("cuMemHostRegister"),
                      standin_count("cuMemFree"), runtime->memory_stats().host_allocations};
  };
  EXPECT_TRUE(brings(start(sources, nullptr), leaves));
  const auto before = allocations();
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(brings(start(sources, nullptr), leaves));
  EXPECT_EQ(allocations(), before);
}

TEST_F(Downloads, FromAPausedStreamDelayNoOthers) {
  Stream paused = new_stream();
  Stream running = new_stream();
  Stream elsewhere = new_stream(1);
  const Bytes bytes = noise(1, 100);
  const auto gate = standin_gate(paused);
  const Pending stuck = start({on_device(bytes, paused)}, paused);
  EXPECT_TRUE(brings(start({on_device(bytes, running)}, running), {bytes}));
  EXPECT_TRUE(brings(start({on_device(bytes, elsewhere, false, 1)}, elsewhere, 1), {bytes}));
  EXPECT_FALSE(stuck->done());
  standin_open(gate);
  EXPECT_TRUE(brings(stuck, {bytes}));
}

TEST_F(Downloads, MakeAHostThatRunsFarAheadWaitInsteadOfFillingTheDevice) {
  Stream stream = new_stream();
  const Source scalar = on_device(noise(0, 4), stream);
  const auto gate = standin_gate(stream);
  std::vector<Pending> downloads;
  for (std::size_t i = 0; i < Downloader::kMaxPending; ++i) {
    overwrite(scalar, stream, i % 256);
    downloads.push_back(start({scalar}, stream));
  }
  EXPECT_EQ(runtime->memory_stats().device_bytes, Downloader::kPageBytes);
  EXPECT_THROW(std::ignore = downloader().start({&scalar, 1}, stream, Wait(Seconds(0.01))),
               Timeout);

  Stream other = new_stream();
  EXPECT_TRUE(brings(start({on_device(noise(1, 4), other)}, other), {noise(1, 4)}));
  standin_open(gate);
  standin_drain();
  downloads.push_back(start({scalar}, stream));
  for (std::size_t i = 0; i < downloads.size(); ++i) {
    const auto value = static_cast<std::byte>(std::min(i, Downloader::kMaxPending - 1));
    ASSERT_TRUE(brings(downloads[i], {Bytes(4, value)})) << i;
  }
}

TEST_F(Downloads, MayBeStartedAndDroppedByManyThreads) {
  standin_schedule_random(1);
  Stream shared = new_stream();
  std::vector<std::jthread> threads;
  for (std::size_t i = 0; i < 4; ++i) {
    Stream stream = i < 2 ? shared : new_stream();
    const Bytes bytes = noise(i, 1 + i * 30 * kKiB);
    threads.emplace_back([this, stream, bytes, source = on_device(bytes, stream)] {
      for (int round = 0; round < 20; ++round) {
        start({source}, stream);
        EXPECT_TRUE(brings(start({source}, stream), {bytes}));
      }
    });
  }
}

TEST(ReadbackOnCpu, IsASnapshotOfAnyStrides) {
  std::vector<std::int32_t> values{1, 2, 3, 4, 5, 6};
  Bytes big = noise(1, kBig);
  const ArrayView transposed{values.data(), dtype_of<std::int32_t>(), {3, 2}, {4, 12}};
  const Readback readback({transposed, view_of(big), {.shape = {0}}}, Device::cpu());
  std::ranges::fill(values, 0);
  std::ranges::fill(big, std::byte{});

  EXPECT_TRUE(readback.ready());
  const Batch batch = readback.get();
  const auto* found = static_cast<const std::int32_t*>(batch[0].data);
  EXPECT_EQ(std::vector(found, found + 6), (std::vector{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(batch[0].shape, (Shape{3, 2}));
  EXPECT_TRUE(holds(batch[1], noise(1, kBig)));
  EXPECT_EQ(batch[2].data, nullptr);
}

using ReadbackOnGpu = OnStandin;

TEST_F(ReadbackOnGpu, WaitsOnlyInGetAndRefusesWhatItCannotRead) {
  Stream stream = new_stream();
  void* memory = device_memory(16);
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  const ArrayView view{memory, dtype_of<float>(), {4}};
  EXPECT_THROW(Readback({{memory, dtype_of<float>(), {2}, {8}}}, Device::cuda(), stream),
               InvalidArgument);
  EXPECT_THROW(Readback({view}, Device::cuda(7), stream), DeviceError);

  const auto gate = standin_gate(stream);
  standin_fill(stream, address, 16, 1);
  const Readback readback({view}, Device::cuda(), stream);
  standin_fill(stream, address, 16, 2);
  EXPECT_FALSE(readback.ready());
  EXPECT_THROW(std::ignore = readback.get(Seconds(0.005)), Timeout);
  EXPECT_TRUE(in_child([&] {
    return !!mentions(message_of<Error>([&] { std::ignore = readback.get(); }), "after a fork");
  }));
  standin_open(gate);
  EXPECT_TRUE(holds(readback.get(kTimeout)[0], Bytes(16, std::byte{1})));
}

}  // namespace
}  // namespace forebay::detail
