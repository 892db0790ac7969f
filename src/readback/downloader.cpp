#include "readback/downloader.hpp"

#include <algorithm>
#include <bit>

#include "core/layout.hpp"
#include "core/system.hpp"
#include "core/text.hpp"
#include "device/driver.hpp"
#include "forebay/error.hpp"
#include "ops/copy.hpp"

namespace forebay::detail {
namespace {

// Polls are a sixteenth of the wait so far apart, so they add about that much to it.
constexpr Clock::duration kShortestPoll = std::chrono::microseconds(50);
constexpr Clock::duration kLongestPoll = std::chrono::milliseconds(5);
constexpr int kPollsPerWait = 16;

// Nothing says when the last readback has been made, and steps may be slow. So staging blocks and
// a few pages are kept for twice as long as the loop has been seen to pause, up to this pause.
constexpr std::chrono::seconds kSlowestStep{60};
constexpr std::size_t kPagesKept = 4;

}  // namespace

Downloader::Downloader(const Driver& driver, int index, BlockPool& blocks, ThreadPool& threads)
    : gpu_(driver, index),
      blocks_(blocks),
      threads_(threads),
      stream_(gpu_.create_stream()),
      slots_(gpu_, [] {}),
      thread_(start_thread("forebay-readbk", [this] { run(); })) {}

void Downloader::stop() {
  {
    const Lock lock(mutex_);
    stopping_ = has_news_ = true;
  }
  woken_.notify_one();
  if (thread_.joinable()) thread_.join();
}

Downloader::StreamKey Downloader::key_of(Stream stream) {
  return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
}

void Downloader::prepare(Stream stream, const Wait& wait) {
  refuse_capture(stream);
  Lock lock(mutex_);
  await_room(key_of(stream), wait, lock);
}

Downloader::Started Downloader::start(std::span<const Source> sources, Stream stream,
                                      const Wait& wait, std::function<void()> on_done) {
  const auto job = std::make_shared<Job>(Job{.key = key_of(stream), .on_done = std::move(on_done)});
  std::vector<std::size_t> sizes;
  sizes.reserve(sources.size());
  for (const Source& source : sources) {
    sizes.push_back(source.bytes);
    job->bytes += source.bytes;
    if (!source.stays) job->snapshot_bytes += source.bytes;
  }
  job->download = Download::create(sizes);

  Lock lock(mutex_);
  await_room(job->key, wait, lock);
  Backlog& backlog = backlogs_[job->key];  // it lasts while it counts this job
  ++backlog.count;
  backlog.bytes += job->bytes;
  backlog.snapshot_bytes += job->snapshot_bytes;
  try {
    {
      const Unlocked unlocked(lock);
      take_snapshot(*job, sources, stream);
    }
    if (fault_) std::rethrow_exception(fault_);
    backlog.unsent.push_back(job);
  } catch (...) {
    if (job->slot) job->slot->abandon();
    release(*job);
    throw;
  }
  Started started{job->download, job->snapshot_bytes > 0 && !job->slot};
  if (backlog.unsent.size() == 1) {
    has_news_ = true;
    lock.unlock();
    woken_.notify_one();
  }
  return started;
}

void Downloader::await_room(const StreamKey& key, const Wait& wait, Lock& lock) {
  const auto has_room = [&] {
    const auto found = backlogs_.find(key);
    if (fault_ || found == backlogs_.end()) return true;
    const Backlog& backlog = found->second;
    return backlog.count < 2 || (backlog.count < kMaxPending && backlog.bytes < kMaxPendingBytes &&
                                 backlog.snapshot_bytes < kMaxSnapshotBytes);
  };
  if (!wait.until(room_made_, lock, has_room)) {
    throw Timeout(kOperation, "the stream's earlier readbacks did not finish in time.");
  }
  if (fault_) std::rethrow_exception(fault_);
}

void Downloader::refuse_capture(Stream stream) {
  if (!gpu_.is_capturing(stream)) return;
  throw Error(kOperation,
              "the stream is capturing a CUDA graph, so the arrays have no values yet. Read the "
              "graph's outputs back after each replay.");
}

// Zero if the device is full.
DeviceAddress Downloader::reserve_snapshot(Job& job) {
  const std::size_t bytes = round_up(job.snapshot_bytes, kLeafAlignment);
  Lock lock(mutex_);
  Backlog& backlog = backlogs_.at(job.key);
  if (backlog.page && backlog.page_used + bytes <= kPageBytes) {
    job.slot = backlog.page;
    return job.slot->address() + std::exchange(backlog.page_used, backlog.page_used + bytes);
  }
  lock.unlock();
  job.slot = slots_.acquire(std::max(bytes, kPageBytes), draining_);
  if (!job.slot) return 0;
  if (bytes < kPageBytes) {
    lock.lock();
    backlog.page = job.slot;
    backlog.page_used = bytes;
    slots_.reclaim();
  }
  return job.slot->address();
}

// The snapshots lie end to end and travel first, as one transfer.
void Downloader::take_snapshot(Job& job, std::span<const Source> sources, Stream stream) {
  const Gpu::Scope scope(gpu_);
  refuse_capture(stream);
  DeviceAddress next = job.snapshot_bytes > 0 ? reserve_snapshot(job) : 0;
  const auto is_copied = [&](const Source& source) { return job.slot && !source.stays; };
  if (job.slot) job.from.add(next, job.snapshot_bytes);
  job.order.reserve(sources.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (!is_copied(sources[i]) || sources[i].bytes == 0) continue;
    gpu_.copy_on_device(next, sources[i].address, sources[i].bytes, stream);
    next += sources[i].bytes;
    job.order.push_back(i);
  }
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (is_copied(sources[i])) continue;
    job.from.add(sources[i].address, sources[i].bytes);
    job.order.push_back(i);
  }
  job.ready = gpu_.record(stream);
}

// Needs the lock, so that the next caller finds the page either in the backlog or in the pool.
void Downloader::release(Job& job) {
  Backlog& backlog = backlogs_.at(job.key);
  backlog.bytes -= job.bytes;
  backlog.snapshot_bytes -= job.snapshot_bytes;
  if (--backlog.count == 0) backlogs_.erase(job.key);
  job.slot.reset();
  slots_.reclaim();
  room_made_.notify_all();
}

void Downloader::run() {
  auto since = Clock::now();
  for (Lock lock(mutex_); !stopping_;) {
    bool advanced = std::exchange(has_news_, false);
    const bool was_idle = backlogs_.empty();
    {
      const Unlocked unlocked(lock);
      try {
        advanced |= advance();
        if (was_idle && !advanced) trim(Clock::now() - since);
      } catch (...) {
        break_down(std::current_exception());
      }
    }
    if (advanced) {
      const auto gap = Clock::now() - since;
      since += gap;
      if (gap < kSlowestStep) linger_ = std::max(linger_, 2 * gap);
    }
    if (!in_flight_.empty() || (advanced && !backlogs_.empty())) continue;

    const auto woken = [&] { return has_news_; };
    if (!backlogs_.empty()) {
      const auto pause = (Clock::now() - since) / kPollsPerWait;
      woken_.wait_for(lock, std::clamp(pause, kShortestPoll, kLongestPoll), woken);
    } else if (demand_ > 0 || slots_.has_spare()) {
      woken_.wait_for(lock, std::chrono::milliseconds(kIdleLifetime) / 4, woken);
    } else {
      woken_.wait(lock, woken);
    }
  }
  break_down(std::make_exception_ptr(Closed(kOperation, "the runtime has stopped.")));
  trim(linger_);
}

// Gives the next stream that has a snapshot ready one piece. With none, ends the oldest piece.
bool Downloader::advance() {
  std::vector<std::shared_ptr<Job>> fronts;
  if (const Lock lock(mutex_); in_flight_.size() < kPiecesInFlight) {
    for (const auto& [key, backlog] : backlogs_) {
      if (!backlog.unsent.empty()) fronts.push_back(backlog.unsent.front());
    }
  }
  for (std::size_t i = 0; i < fronts.size(); ++i) {
    const auto& job = fronts[turn_++ % fronts.size()];
    if (job->ready && !gpu_.has_passed(job->ready)) continue;
    send_piece(job);
    return true;
  }
  if (in_flight_.empty()) return false;
  retire_piece();
  return true;
}

void Downloader::send_piece(const std::shared_ptr<Job>& job) {
  Piece& piece = in_flight_.emplace_back(Piece{job});
  try {
    if (std::exchange(job->ready, nullptr)) {
      if (trace::is_on())
        job->span = std::make_unique<trace::Range>(trace::Kind::kReadback, 0, job->bytes);
      const auto places = job->download->allocate(kOperation, blocks_);
      for (const std::size_t leaf : job->order) {
        job->to.add(reinterpret_cast<std::uintptr_t>(places[leaf].data), places[leaf].bytes);
      }
    }
    if (job->from.left() > 0) piece.staging = acquire_staging(job->from.left());
  } catch (const OutOfMemory&) {
    job->error = std::make_exception_ptr(OutOfMemory(
        kOperation, concat("the host has no room for a result of ", format_size(job->bytes),
                           ". Read it back in parts, or keep fewer results.")));
  }
  if (piece.staging) {
    const Gpu::Scope scope(gpu_);
    piece.bytes = std::min({job->from.left(), piece.staging->size(), kPieceBytes});
    job->from.take(piece.bytes, [&](DeviceAddress from, std::size_t offset, std::size_t bytes) {
      gpu_.copy_to_host(piece.staging->data() + offset, from, bytes, stream_);
    });
    piece.done = gpu_.record(stream_);
  }
  if (job->error || job->from.left() == 0) {
    piece.last = true;
    const Lock lock(mutex_);
    backlogs_.at(job->key).unsent.pop_front();
  }
}

// For up to `bytes`. Powers of two, so that downloads of all sizes share a few blocks.
Lease Downloader::acquire_staging(std::size_t bytes) {
  const std::size_t size = buffer_size_for(std::bit_ceil(std::min(bytes, kPieceBytes)));
  if (const std::size_t demand = kPiecesInFlight * size; demand > demand_) {
    blocks_.change_demand(std::exchange(demand_, demand), demand);
  }
  Lease block = blocks_.acquire(kOperation, size, Bound::kDevice);
  if (blocks_.pin(*block, gpu_)) return block;
  // Without even a ring chunk, the driver stages the copy: slower still, and as correct.
  Lease chunk = blocks_.acquire_ring_chunk(gpu_);
  return chunk ? chunk : block;
}

// The pieces behind this one cross the link while it is copied out.
void Downloader::retire_piece() {
  Piece& piece = in_flight_.front();
  const auto job = piece.job;
  if (piece.done) gpu_.sleep_until(piece.done);
  CopyJob copy;
  copy.expect(job->bytes);
  job->to.take(piece.bytes, [&](std::uintptr_t to, std::size_t offset, std::size_t bytes) {
    copy.add(reinterpret_cast<std::byte*>(to), piece.staging->data() + offset, bytes);
  });
  copy.run(threads_);
  const bool last = piece.last;
  in_flight_.pop_front();
  if (last) finish(*job);
}

void Downloader::finish(Job& job) {
  {
    const Lock lock(mutex_);
    release(job);
  }
  job.span.reset();
  std::exchange(job.download, nullptr)->finish(job.error);
  if (job.on_done) job.on_done();
}

void Downloader::break_down(std::exception_ptr error) {
  // A copy with no event behind it may still be writing its staging block.
  if (!in_flight_.empty()) gpu_.drain(stream_);
  std::vector<std::shared_ptr<Job>> jobs;
  for (const Piece& piece : std::exchange(in_flight_, {})) {
    if (piece.last) jobs.push_back(piece.job);
  }
  {
    const Lock lock(mutex_);
    if (!fault_) fault_ = std::move(error);
    for (auto& [key, backlog] : backlogs_) {
      for (const auto& job : std::exchange(backlog.unsent, {})) jobs.push_back(job);
    }
  }
  for (const auto& job : jobs) {
    if (job->slot) job->slot->abandon();  // the caller's stream may have yet to write it
    job->error = fault_;
    finish(*job);
  }
}

void Downloader::trim(Clock::duration idle) {
  const bool lingers = idle < linger_;
  slots_.shed(lingers ? kPagesKept * kPageBytes : 0, kIdleLifetime);
  if (lingers) return;
  blocks_.change_demand(std::exchange(demand_, 0), 0);
  linger_ = kIdleLifetime;
}

}  // namespace forebay::detail
