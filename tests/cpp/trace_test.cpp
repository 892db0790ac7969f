#include <malloc.h>

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "pipeline/step_meter.hpp"
#include "support.hpp"
#include "trace/recording.hpp"

namespace forebay::detail::trace {
namespace {

constexpr Time kMs = 1'000'000;
constexpr Subject kLoader = 7;

// Stands for Nsight: NVTX hands its calls to whichever tool defines the pointer at the end.
struct NvtxTool {
  std::mutex mutex;
  std::uint64_t issued = 0;
  std::map<std::uint64_t, std::string> open;
  std::set<std::string> ended;
} nvtx_tool;

int attach_nvtx_tool(NvtxGetExportTableFunc_t table_of) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(table_of(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  const auto begin = +[](nvtxDomainHandle_t, const nvtxEventAttributes_t* range) {
    const Lock lock(nvtx_tool.mutex);
    nvtx_tool.open[++nvtx_tool.issued] = range->message.ascii;
    return nvtx_tool.issued;
  };
  const auto end = +[](nvtxDomainHandle_t, nvtxRangeId_t range) {
    const Lock lock(nvtx_tool.mutex);
    nvtx_tool.ended.insert(nvtx_tool.open.extract(range).mapped());
  };
  *table[NVTX_CBID_CORE2_DomainRangeStartEx] = reinterpret_cast<NvtxFunctionPointer>(begin);
  *table[NVTX_CBID_CORE2_DomainRangeEnd] = reinterpret_cast<NvtxFunctionPointer>(end);
  return 1;
}

Call call_of(Outcome outcome, Time wait_ms, Time busy_ms) {
  return {.outcome = outcome, .host_wait = wait_ms * kMs, .host_busy = busy_ms * kMs};
}

void add_epoch(Ledger& ledger, int batches, Time opening_ms) {
  ledger.add(call_of(Outcome::kOpened, opening_ms, 0));
  for (int i = 0; i < batches; ++i) ledger.add(call_of(Outcome::kBatch, 1, 10));
  ledger.add(call_of(Outcome::kEnded, 2, 0));
}

TEST(Ledger, StartUpIsApartAndAnEpochsBoundaryGoesToItsFirstStep) {
  Ledger ledger;
  add_epoch(ledger, 5, 900);
  add_epoch(ledger, 5, 50);
  EXPECT_EQ(ledger.startup, 911 * kMs);
  EXPECT_EQ(ledger.startup_wait, 901 * kMs);
  EXPECT_EQ(ledger.steps, 9);
  EXPECT_EQ(ledger.sums.lost, (9 + 2 + 50) * kMs);  // without the last epoch's end
  EXPECT_EQ(ledger.sums.busy, 90 * kMs);
  EXPECT_EQ(ledger.epoch_starts, 1);
  EXPECT_EQ(ledger.lost_at_starts, 53 * kMs);
  EXPECT_EQ(ledger.late_steps, 1);
}

TEST(Ledger, ALookAtTheFirstBatchBeforeBuildingTheModelIsStartUp) {
  Ledger ledger;
  ledger.add(call_of(Outcome::kOpened, 0, 0));
  ledger.add(call_of(Outcome::kBatch, 1, 30'000));
  add_epoch(ledger, 4, 100);
  EXPECT_EQ(ledger.steps, 3);
  EXPECT_EQ(ledger.sums.busy, 30 * kMs);
}

TEST(Ledger, ALoopThatStartsOverForEachBatchStillHasASteadyState) {
  Ledger ledger;
  for (int i = 0; i < 10; ++i) {
    ledger.add(call_of(Outcome::kOpened, 40, 0));
    ledger.add(call_of(Outcome::kBatch, 1, 10));
  }
  EXPECT_EQ(ledger.steps, 7);
  EXPECT_EQ(ledger.epoch_starts, 7);
  EXPECT_EQ(ledger.lost_at_starts, 41 * kMs * 7);
}

TEST(Ledger, BinsAreBoundedAndLoseNoTime) {
  Ledger ledger;
  for (int i = 0; i <= 5000; ++i) ledger.add(call_of(Outcome::kBatch, i == 4321 ? 77 : 1, 2));
  ASSERT_EQ(ledger.bins.size(), 625U);
  Time lost = 0;
  for (const auto& bin : ledger.bins) lost += bin.lost;
  EXPECT_EQ(lost, ledger.sums.lost);
  EXPECT_EQ(ledger.bins[4320 / 8].worst, 77 * kMs);
}

TEST(Recording, KeepsTheFirstAndLatestSpansAndCountsAll) {
  constexpr Time kCount = 2 * Recording::kMaxSpans;
  Recording recording;
  for (Time i = 0; i < kCount; ++i) recording.add(Span{i, i + 1});
  ASSERT_EQ(recording.spans.size(), Recording::kMaxSpans);
  EXPECT_EQ(recording.spans[0].begin, 0);
  const auto late = std::span(recording.spans).subspan(Recording::kFirstSpans);
  EXPECT_EQ(std::ranges::min(late, {}, &Span::begin).begin, kCount - std::ssize(late));
  EXPECT_EQ(recording.totals.begin()->second.time, kCount);
}

TEST(Recording, EndlessPipelinesTakeBoundedMemory) {
  Recording recording;
  for (Subject subject = 0; subject < 10'000; ++subject) {
    recording.add(Span{.end = 1, .subject = subject});
    recording.add(Call{.subject = subject});
  }
  EXPECT_EQ(recording.totals.size(), Recording::kMaxTotals);
  EXPECT_EQ(recording.ledgers.size(), Recording::kMaxLedgers);
  EXPECT_EQ(recording.uncounted, 20'000 - Recording::kMaxTotals - Recording::kMaxLedgers);
}

class Tracing : public WithRuntime {
 protected:
  void SetUp() override {
    WithRuntime::SetUp();
    start(recording);
  }
  void TearDown() override {
    stop(*recording);
    meter.reset();  // its events belong to the runtime's GPU
    WithRuntime::TearDown();
  }

  [[nodiscard]] Recording::Total total(Kind kind) const {
    Recording::Total sum;
    for (const auto& [key, each] : copy_of(*recording).totals) {
      if (std::get<Kind>(key) != kind) continue;
      sum.count += each.count;
      sum.time += each.time;
      sum.bytes += each.bytes;
    }
    return sum;
  }

  [[nodiscard]] Ledger ledger() const {
    return copy_of(*recording).ledgers[{kLoader, this_track()}];
  }

  // A loop whose steps take the device a simulated minute, and the host no time.
  void run_steps(int count, Stream stream) {
    for (int i = 0; i < count; ++i) {
      meter->end(meter->begin(kLoader, {&gpu(), stream}), Outcome::kBatch);
      standin_busy(stream, 60);
    }
  }

  std::shared_ptr<Recording> recording = std::make_shared<Recording>();
  std::unique_ptr<StepMeter> meter = std::make_unique<StepMeter>();
};

TEST_F(Tracing, SwitchedOffItRecordsAllocatesAndTimesNothing) {
  stop(*recording);
  Counters counters;
  const std::uint64_t ranges = nvtx_tool.issued;
  const std::size_t heap = mallinfo2().uordblks;
  for (int i = 0; i < 100; ++i) {
    const Stopwatch::Interval making(counters.source);
    const Range handing(Kind::kHandOver);
    ASSERT_EQ(mallinfo2().uordblks, heap);
  }
  const auto lane = open(2, 0, true);
  put(*lane, {noise(1, kBig)});
  take(*lane);
  EXPECT_TRUE(recording->spans.empty());
  EXPECT_EQ(nvtx_tool.issued, ranges);
  EXPECT_EQ(standin_count("cuEventElapsedTime"), 0U);
}

TEST_F(Tracing, UploadsAreTimedByTheDevice) {
  standin_set_upload_rate(kBig / 100.0);
  const auto lane = open(2, 0, true);
  put(*lane, {noise(1, kBig), noise(2, 2 * kBig)});
  take(*lane);
  EXPECT_EQ(total(Kind::kUpload).bytes, 3 * kBig);
  EXPECT_NEAR(static_cast<double>(total(Kind::kUpload).time) / 1e9, 300, kTimeout.count());
  EXPECT_EQ(total(Kind::kStaging).count, 0);
}

TEST_F(Tracing, SpansAreNvtxRanges) {
  const auto lane = open(2, 0, true);
  put(*lane, {noise(1, 64)});
  meter->end(meter->begin(kLoader, {}), Outcome::kBatch);
  take(*lane);
  const Lock lock(nvtx_tool.mutex);
  EXPECT_TRUE(nvtx_tool.ended.contains("host copy"));
  EXPECT_TRUE(nvtx_tool.ended.contains("next"));
  EXPECT_TRUE(nvtx_tool.open.empty());
}

TEST_F(Tracing, AStepIsCountedOnceTheDeviceHasDoneItAndTheHostNeverWaits) {
  Stream stream = new_stream();
  const auto gate = standin_gate(stream);
  run_steps(5, stream);
  EXPECT_FALSE(meter->catch_up());
  EXPECT_EQ(ledger().steps, 0);
  standin_open(gate);
  EXPECT_TRUE(eventually([&] { return meter->catch_up(); }));
  EXPECT_EQ(ledger().device_steps, 3);
  EXPECT_EQ(ledger().sums.lost, 0);
  EXPECT_EQ(ledger().sums.busy / kMs, 180'000);
}

TEST_F(Tracing, AFailingDriverLeavesTheHostsTimes) {
  standin_fail("cuEventRecord", CUDA_ERROR_OUT_OF_MEMORY, 0, -1);
  run_steps(5, new_stream());
  EXPECT_EQ(ledger().steps, 3);
  EXPECT_EQ(ledger().device_steps, 0);
}

TEST_F(Tracing, ThreadsRecordWhileRecordingsComeAndGo) {
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&] {
      for (int step = 0; step < 2000; ++step) {
        meter->end(meter->begin(kLoader, {}), Outcome::kBatch);
        const Range copying(Kind::kCopy, kLoader);
      }
    });
  }
  for (int i = 0; i < 20; ++i) {
    const auto other = std::make_shared<Recording>();
    start(other);
    meter->catch_up();
    std::ignore = copy_of(*other);
    stop(*other);
  }
  threads.clear();
  EXPECT_EQ(total(Kind::kCopy).count, 6000);
  EXPECT_EQ(total(Kind::kNext).count, 6000);
}

TEST_F(Tracing, AForkedChildRecordsNothing) {
  EXPECT_TRUE(in_child([] { return !is_on(); }));
  EXPECT_TRUE(is_on());
}

}  // namespace
}  // namespace forebay::detail::trace

extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming): NVTX's name
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr =
    forebay::detail::trace::attach_nvtx_tool;
}
