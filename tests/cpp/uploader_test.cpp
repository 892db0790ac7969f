// Batches on their way to the stand-in GPU, while all goes well.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>

#include "support.hpp"

namespace forebay::detail {
namespace {

using Uploads = WithRuntime;

// Small, big and empty leaves, in sizes that change from batch to batch.
std::vector<Bytes> ragged(std::size_t index) {
  return {noise(index, 1 + index * 37), noise(index + 100, kBig - 2000 + index % 4 * 1501), Bytes(),
          noise(index + 200, 300)};
}

std::vector<Bytes> even(std::size_t index) { return {noise(index, kBig), noise(index + 100, 64)}; }

TEST_F(Uploads, TheConsumersStreamWaitsForTheCopyAndTheHostDoesNot) {
  Stream stream = new_stream();
  void* own = device_memory(kBig);
  for (const bool lent : {true, false}) {
    restart();
    const auto lane = open();
    standin_hold_uploads(1);
    put(*lane, {noise(lent, kBig)});
    if (lent) {
      step(stream, take(*lane, stream), {noise(lent, kBig)});
    } else {
      hand_over("test", front_of(*lane).staged, {&own, 1}, stream, runtime->threads());
      step(stream, own, noise(lent, kBig));
    }
    standin_hold_uploads(0);
    check_steps();
  }
}

TEST_F(Uploads, ABlockIsNotReusedUntilItsCopyFinishes) {
  const auto lane = open();
  const auto idle = [&] { return runtime->memory_stats().idle_host_bytes; };
  standin_hold_uploads(1);
  put(*lane, {noise(1, kBig)});
  take(*lane);
  EXPECT_TRUE(stays([&] { return idle() == 0; }));
  standin_hold_uploads(0);
  EXPECT_TRUE(eventually([&] { return idle() == kBig; }));
}

TEST_F(Uploads, TheBytesAreRightUnderEveryScheduleStreamAndDevice) {
  constexpr std::size_t kBatches = 8;
  std::vector<std::vector<Bytes>> batches(kBatches);
  for (std::size_t i = 0; i < kBatches; ++i) batches[i] = ragged(i);
  for (unsigned run = 0; run < 72 && !HasFailure(); ++run) {
    SCOPED_TRACE(run);
    const int device = static_cast<int>(run % 2);
    Stream stream = run / 2 % 2 == 0 ? nullptr : new_stream(device);
    const bool lent = run / 4 % 2 == 0;
    restart(run / 8 % 3 == 2 ? 256 * kKiB : kGiB);
    if (run >= 8) standin_schedule_random(run);
    void* const own[] = {device_memory(kKiB, device), device_memory(2 * kBig, device), nullptr,
                         device_memory(kKiB, device)};

    const auto lane = open(1 + run % 3, device);
    const std::jthread producer([&] {
      for (const auto& batch : batches) put(*lane, batch);
    });
    for (const auto& batch : batches) {
      if (lent) {
        step(stream, take(*lane, stream), batch);
        continue;
      }
      const auto front = front_of(*lane);
      hand_over("test", front.staged, own, stream, runtime->threads());
      lane->pop(front.ticket);
      for (const std::size_t i : {0, 1, 3}) step(stream, own[i], batch[i]);
    }
    check_steps();
    EXPECT_EQ(take_violations(), "");
  }
}

TEST_F(Uploads, TheFrontNeverWaitsForASlotBehindLaterBatches) {
  const auto lane = open(3);
  const Ticket tickets[] = {lane->claim(), lane->claim(), lane->claim()};
  for (const Ticket ticket : {tickets[2], tickets[1], tickets[0]}) {
    const Bytes bytes = noise(ticket, kBig);
    const Input input{view_of(bytes), true};
    stage(*lane, ticket, {&input, 1});
    lane->set_depth(1);
  }
  for (const Ticket ticket : tickets) step(nullptr, take(*lane), {noise(ticket, kBig)});
}

TEST_F(Uploads, HostLeavesStayBehindAndSmallLeavesTravelTogether) {
  const auto lane = open();
  const std::vector<Bytes> leaves{noise(1, 10), noise(2, kBig), noise(3, 20), noise(4, 30)};
  const Input inputs[] = {{view_of(leaves[0]), true},
                          {view_of(leaves[1]), false},
                          {view_of(leaves[2]), false},
                          {view_of(leaves[3]), true}};
  stage(*lane, lane->claim(), inputs);
  Bytes copied(20);
  void* const to[] = {nullptr, nullptr, copied.data(), nullptr};
  hand_over("test", front_of(*lane).staged, to, nullptr, runtime->threads());
  EXPECT_TRUE(copied == leaves[2]);

  const Batch batch = take(*lane);
  for (const std::size_t i : {0, 3}) step(nullptr, batch[i].data, leaves[i]);
  for (const std::size_t i : {1, 2}) {
    EXPECT_TRUE(holds(batch[i], leaves[i]));
    EXPECT_FALSE(gpu().is_pinned(batch[i].data, 1));
  }
  EXPECT_EQ(standin_count("cuMemcpyHtoDAsync"), 1U);
}

TEST_F(Uploads, SteadyStateAllocatesPinsAndFreesNothing) {
  const auto lane = open(2);
  for (std::size_t i = 0; i < 100; ++i) {
    put(*lane, even(i));
    if (i > 0) take(*lane);
  }
  // At most: two blocks for each batch that is queued or in flight, and a slot for each place.
  constexpr std::size_t kMaxBlocks = 2 * (2 + Uploader::kPiecesInFlight);
  EXPECT_LE(runtime->memory_stats().host_allocations, kMaxBlocks);
  EXPECT_LE(standin_count("cuMemHostRegister"), kMaxBlocks);
  EXPECT_LE(standin_count("cuMemAlloc"), 4U);
  EXPECT_LE(standin_count("cuEventCreate"), 16U);
  EXPECT_EQ(standin_count("cuMemFree") + standin_count("cuMemHostUnregister"), 0U);
  EXPECT_EQ(standin_count("pageable_copies") + lane->stats().pageable_bytes, 0U);
}

TEST_F(Uploads, AHostFarAheadOfItsStreamHasFewSlotsAndDelaysNoOtherLane) {
  Stream paused = new_stream();
  const auto gate = standin_gate(paused);
  const auto ahead = open(2);
  std::size_t taken = 0;
  for (; taken < 10; ++taken) {
    put(*ahead, even(taken));
    if (taken >= 3 && stays([&] { return !ahead->has_front(); })) break;
    step(paused, take(*ahead, paused), even(taken));
  }
  EXPECT_EQ(standin_count("cuMemAlloc"), 3U);

  Stream running = new_stream();
  const auto other = open(2);
  for (std::size_t i = 0; i < 10; ++i) {
    put(*other, even(i));
    step(running, take(*other, running), even(i));
  }
  standin_open(gate);
  if (taken < 10) step(paused, take(*ahead, paused), even(taken));
}

TEST_F(Uploads, KeptBatchesBlockNothingAndNeverChange) {
  auto lane = open(1);
  std::vector<Batch> kept;
  for (std::size_t i = 0; i < 30; ++i) {
    put(*lane, even(i));
    Batch batch = take(*lane);
    if (i % 3 == 0) kept.push_back(std::move(batch));
  }
  lane.reset();
  for (std::size_t i = 0; i < kept.size(); ++i) step(nullptr, kept[i], even(3 * i));
}

TEST_F(Uploads, PastThePinnedLimitBytesGoThroughTheRing) {
  for (const bool refused : {false, true}) {
    restart(refused ? kGiB : kMiB);
    if (refused) standin_fail("cuMemHostRegister", CUDA_ERROR_NOT_SUPPORTED, 0, -1);
    const auto lane = open();
    const std::vector<Bytes> batch{noise(1, 2 * kMiB + 5)};
    put(*lane, batch);
    step(nullptr, take(*lane), batch);
    EXPECT_EQ(lane->stats().pageable_bytes, batch[0].size());
    EXPECT_LE(runtime->memory_stats().pinned_bytes, refused ? 4 * kMiB : kMiB / 4);
  }
  EXPECT_EQ(standin_count("pageable_copies"), 0U);
}

TEST_F(Uploads, TheBytesStayRightWhileThePinnedLimitChanges) {
  standin_schedule_random(1);
  const auto lane = open(3);
  constexpr std::size_t kLimits[] = {kGiB, 0, kMiB, 64 * kKiB, 512 * kKiB};
  for (std::size_t i = 0; i < 40; ++i) {
    put(*lane, ragged(i));
    runtime->blocks().set_pinned_limit(kLimits[i % std::size(kLimits)]);
    if (i >= 2) step(nullptr, take(*lane), ragged(i - 2));
  }
}

TEST_F(Uploads, ABigBatchTravelsInBoundedPieces) {
  constexpr std::size_t kMaxQueued = Uploader::kPiecesInFlight * Uploader::kPieceBytes;
  const auto lane = open();
  const Bytes bytes = noise(1, kMaxQueued + kMiB);
  standin_hold_uploads(1);
  const Input input{{pinned_copy_of(bytes), {}, view_of(bytes).shape}, true, lane};
  stage(*lane, lane->claim(), {&input, 1});
  EXPECT_TRUE(eventually([] { return standin_count("h2d_bytes") >= kMaxQueued; }));
  standin_hold_uploads(0);
  take(*lane);
  EXPECT_EQ(standin_count("h2d_bytes"), bytes.size());
  EXPECT_EQ(standin_count("largest_h2d"), Uploader::kPieceBytes);
  EXPECT_EQ(standin_count("max_h2d_queued_bytes"), kMaxQueued);
}

// The source's last page cannot be read. The fault holds the host copy until an upload is seen.
TEST_F(Uploads, TheLinkStartsBeforeTheHostCopyEnds) {
  constexpr std::size_t kBytes = 34 * kMiB;
  static std::atomic<bool> overlapped;
  static std::byte* last_page;
  const Bytes bytes = noise(1, kBytes);
  void* source = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  last_page =
      static_cast<std::byte*>(std::memcpy(source, bytes.data(), kBytes)) + kBytes - getpagesize();
  ASSERT_EQ(mprotect(last_page, 1, PROT_NONE), 0);
  struct sigaction hold = {};
  struct sigaction before = {};
  hold.sa_handler = [](int) {
    overlapped = eventually([] { return standin_count("h2d_bytes") >= kBytes - 2 * kMiB; });
    mprotect(last_page, 1, PROT_READ);
  };
  overlapped = false;
  sigaction(SIGSEGV, &hold, &before);

  const auto lane = open();
  const Input input{{source, {}, view_of(bytes).shape}, true};
  stage(*lane, lane->claim(), {&input, 1});
  sigaction(SIGSEGV, &before, nullptr);
  munmap(source, kBytes);
  EXPECT_TRUE(overlapped);
  const Batch batch = take(*lane);
  step(nullptr, batch[0].data, bytes);
}

TEST_F(Uploads, BorrowedPinnedMemoryGoesStraightAndIsHeldUntilCopied) {
  const auto lane = open();
  const Bytes bytes = noise(1, kBig);
  Input input{{pinned_copy_of(bytes), {}, view_of(bytes).shape}, true, std::make_shared<int>()};
  const std::weak_ptr<const void> loan = input.borrowed;
  standin_hold_uploads(1);
  stage(*lane, lane->claim(), {&input, 1});
  input.borrowed.reset();
  const Batch batch = take(*lane);
  step(nullptr, batch, {bytes});
  EXPECT_TRUE(stays([&] { return !loan.expired(); }));
  standin_hold_uploads(0);
  EXPECT_TRUE(eventually([&] { return loan.expired(); }));
  EXPECT_EQ(runtime->memory_stats().host_allocations, 0U);
}

TEST_F(Uploads, MemoryThatIsNotBorrowedPinnedAndDenseIsCopiedFirst) {
  const auto lane = open();
  const Bytes bytes = noise(1, kBig);
  const Shape shape = view_of(bytes).shape;
  std::byte* pinned = pinned_copy_of(bytes);
  const auto loan = std::make_shared<int>();
  const Input inputs[] = {{view_of(bytes), true, loan},
                          {{pinned, {}, shape}, true},
                          {{pinned + kBig - 1, {}, shape, {-1}}, true, loan}};
  stage(*lane, lane->claim(), inputs);
  std::memset(pinned, 0, kBig);
  step(nullptr, take(*lane), {bytes, bytes, Bytes(bytes.rbegin(), bytes.rend())});
  EXPECT_EQ(standin_count("pageable_copies"), 0U);
}

TEST_F(Uploads, ASettledBatchArrivesOnlyAfterItsCopy) {
  const auto lane = open(1, 0, true);
  standin_hold_uploads(1);
  put(*lane, even(0));
  EXPECT_TRUE(stays([&] { return !lane->has_front(); }));
  standin_hold_uploads(0);
  take(*lane);
  EXPECT_EQ(standin_count("h2d_bytes_done"), kBig + 64);
}

}  // namespace
}  // namespace forebay::detail
