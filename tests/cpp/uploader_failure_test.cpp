// Batches on their way to the stand-in GPU, under closing, full memory, graph capture and faults.
#include <atomic>
#include <thread>

#include "support.hpp"

namespace forebay::detail {
namespace {

class Trouble : public WithRuntime {
 protected:
  static void leave_room_for(std::size_t bytes) {
    std::size_t available = 0;
    std::size_t total = 0;
    cuMemGetInfo(&available, &total);
    standin_set_device_memory(total - available + bytes);
  }

  static void begin_capture(Stream stream) {
    EXPECT_EQ(cuStreamBeginCapture(static_cast<CUstream>(stream), CU_STREAM_CAPTURE_MODE_GLOBAL),
              CUDA_SUCCESS);
  }

  static void end_capture(Stream stream) {
    CUgraph graph = nullptr;
    EXPECT_EQ(cuStreamEndCapture(static_cast<CUstream>(stream), &graph), CUDA_SUCCESS);
  }
};

TEST_F(Trouble, ClosingMidUploadNeitherWaitsNorReleasesWhatTheCopyUses) {
  auto lane = open();
  standin_hold_uploads(1);
  put(*lane, {noise(1, kBig)});
  EXPECT_TRUE(eventually([] { return standin_count("h2d_bytes") == kBig; }));
  lane->close();
  EXPECT_THROW(take(*lane), Closed);

  lane = open();
  put(*lane, {noise(2, kBig)});
  EXPECT_EQ(runtime->memory_stats().host_allocations, 2U);
  standin_hold_uploads(0);
  step(nullptr, take(*lane), {noise(2, kBig)});
}

TEST_F(Trouble, ClosingAtAnyMomentEndsBothSidesAndReturnsEveryBlock) {
  const std::vector<Bytes> batch{noise(1, kBig), noise(2, 9)};
  for (unsigned run = 0; run < 40; ++run) {
    standin_schedule_random(run);
    const auto lane = open(1 + run % 3, 0, run % 2 == 0);
    const std::jthread producer([&] { EXPECT_THROW(for (;;) put(*lane, batch), Closed); });
    const std::jthread closer([&] {
      std::this_thread::sleep_for(std::chrono::microseconds(run * 50));
      lane->close();
    });
    EXPECT_THROW(for (;;) step(nullptr, take(*lane), batch), Closed);
  }
  EXPECT_TRUE(eventually([&] {
    const MemoryStats stats = runtime->memory_stats();
    return stats.idle_host_bytes == stats.host_bytes;
  }));
}

TEST_F(Trouble, ABatchTooBigForTheDeviceFailsAlone) {
  leave_room_for(4 * kBig);
  const auto lane = open(3);
  for (const std::size_t size : {kBig, 8 * kBig, 2 * kBig}) put(*lane, {noise(1, size)});
  step(nullptr, take(*lane), {noise(1, kBig)});
  EXPECT_TRUE(mentions(message_of<OutOfMemory>([&] { take(*lane); }), "test: cuda:0 has no room"));
  step(nullptr, take(*lane), {noise(1, 2 * kBig)});
}

TEST_F(Trouble, ANearlyFullDeviceMakesDoWithOneSlot) {
  void* own = device_memory(2 * kBig);
  leave_room_for(2 * kBig);
  const auto lane = open(3);
  const auto batch = [](std::size_t i) { return noise(i, kBig + i * 8 * kKiB); };
  for (std::size_t i = 0; i < 12; ++i) {
    put(*lane, {batch(i)});
    if (i < 2) continue;
    hand_over("test", front_of(*lane).staged, {&own, 1}, nullptr, runtime->threads());
    lane->pop(i - 2);
    step(nullptr, own, batch(i - 2));
  }
}

TEST_F(Trouble, OnAFullDeviceANewLaneWaitsForTheLastOnesSlots) {
  leave_room_for(kBig);
  Stream stream = new_stream();
  const auto gate = standin_gate(stream);
  auto lane = open();
  put(*lane, {noise(1, kBig)});
  step(stream, take(*lane, stream), {noise(1, kBig)});

  lane = open();
  put(*lane, {noise(2, kBig)});
  EXPECT_TRUE(stays([&] { return !lane->has_front(); }));
  standin_open(gate);
  step(stream, take(*lane, stream), {noise(2, kBig)});
}

TEST_F(Trouble, ACapturingStreamIsRefusedAndLosesNoBatch) {
  Stream stream = new_stream(0, CU_STREAM_DEFAULT);
  void* own = device_memory(kBig);
  const auto lane = open();
  put(*lane, {noise(1, kBig)});
  begin_capture(stream);
  for (Stream refused : {stream, Stream{}}) {
    EXPECT_TRUE(mentions(message_of<Error>([&] { take(*lane, refused); }), "capturing"));
    EXPECT_THROW(hand_over("test", front_of(*lane).staged, {&own, 1}, refused, runtime->threads()),
                 Error);
  }
  end_capture(stream);
  step(stream, take(*lane, stream), {noise(1, kBig)});
}

TEST_F(Trouble, ABatchDroppedDuringACaptureIsLeftToTheGraph) {
  Stream stream = new_stream();
  const auto lane = open();
  put(*lane, {noise(0, kBig)});
  void* captured = nullptr;
  {
    const Batch batch = take(*lane, stream);
    captured = batch[0].data;
    begin_capture(stream);
  }
  end_capture(stream);
  for (std::size_t i = 1; i < 10; ++i) {
    put(*lane, {noise(i, kBig)});
    take(*lane, stream);
  }
  step(stream, captured, noise(0, kBig));
}

TEST_F(Trouble, APipelineDoesNotRuinAnotherThreadsCapture) {
  Stream capturing = new_stream();
  Stream stream = new_stream();
  begin_capture(capturing);
  std::thread([&] {
    {
      const auto lane = open();
      for (std::size_t i = 0; i < 10; ++i) {
        if (i == 5) runtime->blocks().set_pinned_limit(64 * kKiB);
        put(*lane, {noise(i, kBig)});
        step(stream, take(*lane, stream), {noise(i, kBig)});
      }
    }
    runtime.reset();
  }).join();
  end_capture(capturing);
}

TEST_F(Trouble, ACopyWhoseEventFailedKeepsItsSourceUntilItEnds) {
  const auto lane = open();
  const Bytes bytes = noise(1, kBig);
  Input input{{pinned_copy_of(bytes), {}, view_of(bytes).shape}, true, std::make_shared<int>()};
  const std::weak_ptr<const void> loan = input.borrowed;
  standin_fail("cuEventRecord", CUDA_ERROR_UNKNOWN, 0, 1);
  stage(*lane, lane->claim(), {&input, 1});
  input.borrowed.reset();
  EXPECT_TRUE(mentions(message_of<DeviceError>([&] { take(*lane); }), "cuEventRecord failed"));
  EXPECT_TRUE(eventually([&] { return loan.expired(); }));
  EXPECT_EQ(standin_count("h2d_bytes_done"), kBig);
}

TEST_F(Trouble, AFaultWakesTheConsumerAndAnswersEveryLaterBatch) {
  const auto lane = open(2, 0, true);
  standin_hold_uploads(1);
  put(*lane, {noise(1, kBig)});
  EXPECT_TRUE(eventually([] { return standin_count("cuEventSynchronize") > 0; }));
  standin_fail("cuStreamQuery", CUDA_ERROR_ILLEGAL_ADDRESS, 0, 1);
  cuStreamQuery(nullptr);
  EXPECT_TRUE(mentions(message_of<DeviceError>([&] { take(*lane); }), "(700)"));
  const auto later = open();
  put(*later, {noise(2, 10)});
  EXPECT_TRUE(mentions(message_of<DeviceError>([&] { take(*later); }), "(700)"));
}

class Faults : public Trouble, public testing::WithParamInterface<CUresult> {
 protected:
  // Runs a short pipeline, with one leaf through the ring. Any call may throw DeviceError, but a
  // batch that is delivered holds the right bytes, unless the fault drops the step that reads it.
  void run(bool settle) {
    const auto attempt = [](const std::function<void()>& body) {
      return message_of<DeviceError>(body).empty();
    };
    std::shared_ptr<Lane> lane;
    if (!attempt([&] { lane = open(2, 0, settle); })) return;
    std::vector<std::pair<std::uint64_t, std::uint32_t>> steps;
    for (std::size_t i = 0; i < 4 && lane->can_claim(); ++i) {
      if (!attempt([&] { put(*lane, {noise(i, 100), noise(i, kBig)}); })) break;
      if (i == 0) continue;
      attempt([&] {
        const Ticket ticket = front_of(*lane).ticket;
        for (const Array& leaf : take(*lane)) {
          const auto address = reinterpret_cast<std::uintptr_t>(leaf.data);
          steps.emplace_back(standin_step(nullptr, address, leaf.bytes),
                             checksum(noise(ticket, leaf.bytes)));
        }
      });
    }
    for (const auto& [ticket, crc] : steps) {
      const std::uint32_t found = standin_step_result(ticket);
      EXPECT_TRUE(found == crc || (found == 0 && GetParam() == CUDA_ERROR_ILLEGAL_ADDRESS));
    }
  }
};

TEST_P(Faults, AtAnyDriverCallNeverHangOrDeliverWrongBytes) {
  for (int skip = 0; !HasFailure(); ++skip) {
    SCOPED_TRACE(skip);
    restart(240 * kKiB);  // room to pin the small leaves' block and a ring, but not much else
    standin_reset();
    standin_fail("*", GetParam(), skip, 1);
    // A thread of its own, since the call that restores a context may be the one to fail.
    std::thread([&] { EXPECT_NO_THROW(run(skip % 3 == 0)); }).join();
    runtime.reset();
    EXPECT_EQ(take_violations(), "");
    if (standin_count("calls") <= static_cast<std::uint64_t>(skip)) break;
  }
}

INSTANTIATE_TEST_SUITE_P(Trouble, Faults,
                         testing::Values(CUDA_ERROR_UNKNOWN, CUDA_ERROR_ILLEGAL_ADDRESS),
                         [](const auto& fault) { return fault.index == 0 ? "Once" : "Sticky"; });

}  // namespace
}  // namespace forebay::detail
