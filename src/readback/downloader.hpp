#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "core/thread_pool.hpp"
#include "core/wait.hpp"
#include "device/gpu.hpp"
#include "memory/block_pool.hpp"
#include "memory/slot_pool.hpp"
#include "pipeline/runtime.hpp"
#include "readback/download.hpp"
#include "readback/runs.hpp"
#include "trace/span.hpp"

namespace forebay::detail {

// The only code that copies from a GPU: one thread and one stream, which serve the callers'
// streams in turn, a piece at a time. It polls their events and sleeps only on its own, so a
// stream that is paused delays no other.
//
// The first failure of the driver on that thread is final: it ends every download, then and later.
class Downloader final : public GpuService {
 public:
  static constexpr std::string_view kOperation = "readback";

  // Bounded, because copies in one direction run one at a time.
  static constexpr std::size_t kPieceBytes = std::size_t{8} << 20U;
  static constexpr std::size_t kPiecesInFlight = BlockPool::kRingChunks;

  // A stream's snapshots are packed into slots of this size.
  static constexpr std::size_t kPageBytes = std::size_t{1} << 20U;

  // The backlog at which a stream's next caller waits. Two downloads are allowed at any size.
  static constexpr std::size_t kMaxPending = 1024;
  static constexpr std::size_t kMaxPendingBytes = std::size_t{1} << 30U;
  static constexpr std::size_t kMaxSnapshotBytes = std::size_t{64} << 20U;

  // Dense device memory.
  struct Source {
    DeviceAddress address = 0;
    std::size_t bytes = 0;
    bool stays = false;  // unchanged until the download is done, so it needs no snapshot
  };

  struct Started {
    std::shared_ptr<Download> download;
    bool in_place = false;  // there was no room for a snapshot, so every source must stay
  };

  Downloader(const Driver& driver, int index, BlockPool& blocks, ThreadPool& threads);
  Downloader(const Downloader&) = delete;
  ~Downloader() override { stop(); }

  void stop() override;  // what is unfinished ends with Closed

  // Reads the sources as they are at this point of `stream`. Waits only for room in the backlog.
  // Throws Error, having enqueued nothing, if the stream is capturing a graph. Unless it throws,
  // `on_done` will be called on the downloader's thread, with no lock held.
  [[nodiscard]] Started start(std::span<const Source> sources, Stream stream, const Wait& wait,
                              std::function<void()> on_done = {});

  // Waits and throws as start() would: for callers about to take a snapshot of their own.
  void prepare(Stream stream, const Wait& wait);

  [[nodiscard]] const Gpu& gpu() const override { return gpu_; }

 private:
  // The per-thread handle names another stream on each thread.
  using StreamKey = std::pair<Stream, std::thread::id>;

  struct Job {
    StreamKey key = {};
    std::size_t bytes = 0;
    std::size_t snapshot_bytes = 0;
    std::shared_ptr<Download> download = nullptr;
    std::function<void()> on_done = {};
    std::shared_ptr<Slot> slot = nullptr;
    Event ready = nullptr;                // behind the snapshot; null once seen to have passed
    std::vector<std::size_t> order = {};  // of the leaves, as they travel
    Runs from = {};
    Runs to = {};
    std::exception_ptr error = nullptr;
    std::unique_ptr<trace::Range> span = nullptr;  // in a profile, from its first piece on
  };

  // One stream's unfinished downloads.
  struct Backlog {
    std::deque<std::shared_ptr<Job>> unsent;
    std::size_t count = 0;
    std::size_t bytes = 0;
    std::size_t snapshot_bytes = 0;
    std::shared_ptr<Slot> page;
    std::size_t page_used = 0;
  };

  // Copies into one staging block that end with one event.
  struct Piece {
    std::shared_ptr<Job> job;
    Lease staging = nullptr;
    std::size_t bytes = 0;
    Event done = nullptr;
    bool last = false;
  };

  // On callers' threads.
  static StreamKey key_of(Stream stream);
  void await_room(const StreamKey& key, const Wait& wait, Lock& lock);
  void refuse_capture(Stream stream);
  DeviceAddress reserve_snapshot(Job& job);
  void take_snapshot(Job& job, std::span<const Source> sources, Stream stream);
  void release(Job& job);

  // On the downloader's.
  void run();
  bool advance();
  void send_piece(const std::shared_ptr<Job>& job);
  Lease acquire_staging(std::size_t bytes);
  void retire_piece();
  void finish(Job& job);
  void break_down(std::exception_ptr error);
  void trim(Clock::duration idle);

  Gpu gpu_;
  BlockPool& blocks_;
  ThreadPool& threads_;
  Stream stream_;
  SlotPool slots_;  // a slot comes back only after its work was seen to end, so it has no events
  const SlotPool::Draining draining_ = std::make_shared<std::atomic<std::size_t>>(0);

  // The downloader's thread alone uses these.
  std::deque<Piece> in_flight_;
  std::size_t turn_ = 0;
  std::size_t demand_ = 0;
  Clock::duration linger_ = kIdleLifetime;

  std::mutex mutex_;
  std::condition_variable woken_;
  std::condition_variable room_made_;
  std::map<StreamKey, Backlog> backlogs_;
  std::exception_ptr fault_;
  bool has_news_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace forebay::detail
