#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "device/gpu.hpp"
#include "memory/block_pool.hpp"
#include "memory/slot_pool.hpp"
#include "pipeline/staged_batch.hpp"
#include "trace/counters.hpp"

namespace forebay::detail {

// The only code that copies to a GPU: one thread and one stream, which serve the device's lanes
// in turn, a piece at a time. It never waits on a consumer's stream, so no consumer delays another.
//
// The first failure of the driver is final: it is the answer to every batch from then on.
class Uploader {
 public:
  // Bounded, because copies in one direction run one at a time, and ours must not keep the
  // framework's waiting.
  static constexpr std::size_t kPieceBytes = std::size_t{8} << 20U;
  static constexpr std::size_t kPiecesInFlight = BlockPool::kRingChunks;

  // One lane, as the uploader sees it.
  struct Client {
    std::string operation;
    std::shared_ptr<Counters> counters;
    bool settle = false;  // answer when the copy has finished, not when it is enqueued

    // Called for each batch, or each try, on the uploader's thread, with no lock held.
    std::function<void(std::uint64_t ticket, std::exception_ptr error)> answer;
    // Called likewise once the driver has failed, whether or not the lane has a batch here.
    std::function<void(std::exception_ptr error)> faulted;
  };
  class Channel;

  Uploader(const Driver& driver, int index, BlockPool& blocks);
  Uploader(const Uploader&) = delete;
  ~Uploader() { stop(); }

  void stop();  // returns once every channel is closed and every copy has finished

  // None of these blocks or calls the driver.
  [[nodiscard]] std::shared_ptr<Channel> open(Client client);
  void submit(Channel& channel, std::uint64_t ticket, std::shared_ptr<StagedBatch> staged);
  // Batches from ticket `first` on are undelivered; `count` of them may be on the device.
  void set_window(Channel& channel, std::uint64_t first, std::size_t count);
  // A batch that is answered with OutOfMemory, or was abandoned, holds up the later ones until
  // this has it tried again or the window moves past it.
  void retry(Channel& channel);
  void close(Channel& channel);
  void wake();  // a batch was filled further, or abandoned

  // These two are for a user's thread, since they may call FrameworkCaches::release.
  // Gives the driver back all unused device memory, ours and the frameworks'.
  void make_room();
  // A slot outside any lane's quota, for a consumer to fill. Throws OutOfMemory.
  [[nodiscard]] std::shared_ptr<Slot> lend_slot(std::string_view operation, std::size_t bytes);

  [[nodiscard]] Gpu& gpu() { return gpu_; }
  [[nodiscard]] SlotPool& slots() { return slots_; }

 private:
  struct Job {
    std::uint64_t ticket = 0;
    std::shared_ptr<StagedBatch> staged = nullptr;
    std::size_t transfer = 0;    // the next byte to send is in this transfer,
    std::size_t within = 0;      // this far in,
    std::size_t sent = 0;        // and this far into all of them
    std::size_t conversion = 0;  // after those, the next row is in this one, `within` rows in
  };

  // Copies, or a kernel, that end with one event, and the memory that they read until then.
  struct Piece {
    Event done = nullptr;
    std::vector<std::shared_ptr<const void>> sources = {};
    std::shared_ptr<Channel> settles = nullptr;
    std::uint64_t ticket = 0;
    std::shared_ptr<Nanoseconds> clock = nullptr;  // wants the time from `began` to `done`
    Event began = nullptr;
    std::optional<trace::Span> span = {};  // in a profile; it begins when the piece is enqueued
  };

  enum class Step { kIdle, kNeedsSlot, kAdvanced };

  void run();
  Step visit_all(const std::vector<std::shared_ptr<Channel>>& channels);
  Step visit(const std::shared_ptr<Channel>& channel);
  Step take_slot(Channel& channel, Job& job);
  bool send_piece(Channel& channel, Job& job);
  void convert_piece(const Channel& channel, Job& job);
  Piece& add_piece(const Channel& channel);
  void begin(Piece& piece, std::size_t bytes);
  void end(Piece& piece, Slot& slot);
  void retire_piece();
  void record_time(const Piece& piece);
  void break_down(std::exception_ptr error);
  [[noreturn]] void refuse(std::string_view operation, std::size_t bytes) const;
  [[nodiscard]] std::size_t slot_demand() const;

  Gpu gpu_;
  BlockPool& blocks_;
  Stream stream_;
  SlotPool slots_;

  // The uploader's thread alone uses these.
  std::deque<Piece> in_flight_;
  std::exception_ptr fault_;
  std::size_t turn_ = 0;
  RecentDemand recent_demand_;
  trace::Time busy_until_ = 0;  // the end of the latest span

  mutable std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<std::shared_ptr<Channel>> channels_;
  bool has_news_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace forebay::detail
