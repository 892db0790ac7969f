#include "pipeline/uploader.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/system.hpp"
#include "core/text.hpp"
#include "device/framework_caches.hpp"
#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

// A consumer's events are polled, since sleeping on one would stall every other lane. That only
// happens while the device has steps queued up, so the delay costs nothing.
constexpr std::chrono::microseconds kShortestPause{50};
constexpr std::chrono::microseconds kLongestPause{5000};

}  // namespace

class Uploader::Channel {
 public:
  explicit Channel(Client lane) : client(std::move(lane)) {}

  const Client client;
  const SlotPool::Draining draining = std::make_shared<std::atomic<std::size_t>>(0);

  // Guarded by the uploader's mutex.
  std::deque<Job> queued;
  std::uint64_t first = 0;
  std::size_t window = 0;
  bool stalled = false;  // there was no room for its current batch, which waits for another try
  bool closed = false;

  // The uploader's thread alone uses these.
  std::optional<Job> current;
  std::size_t largest = 0;
  bool knows_fault = false;
};

Uploader::Uploader(const Driver& driver, int index, BlockPool& blocks)
    : gpu_(driver, index),
      blocks_(blocks),
      stream_(gpu_.create_stream()),
      slots_(gpu_, [this] { wake(); }),
      thread_(start_thread("forebay-upload", [this] { run(); })) {}

void Uploader::stop() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  wake();
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<Uploader::Channel> Uploader::open(Client client) {
  auto channel = std::make_shared<Channel>(std::move(client));
  const Lock lock(mutex_);
  channels_.push_back(channel);
  return channel;
}

void Uploader::submit(Channel& channel, std::uint64_t ticket, std::shared_ptr<StagedBatch> staged) {
  {
    const Lock lock(mutex_);
    channel.queued.push_back({.ticket = ticket, .staged = std::move(staged)});
  }
  wake();
}

void Uploader::set_window(Channel& channel, std::uint64_t first, std::size_t count) {
  {
    const Lock lock(mutex_);
    channel.first = first;
    channel.window = count;
  }
  wake();
}

void Uploader::retry(Channel& channel) {
  {
    const Lock lock(mutex_);
    channel.stalled = false;
  }
  wake();
}

void Uploader::close(Channel& channel) {
  std::deque<Job> dropped;
  {
    const Lock lock(mutex_);
    channel.closed = true;
    dropped.swap(channel.queued);
  }
  wake();
}

void Uploader::wake() {
  {
    const Lock lock(mutex_);
    has_news_ = true;
  }
  woken_.notify_one();
}

void Uploader::run() {
  auto pause = kShortestPause;
  std::vector<std::shared_ptr<Channel>> channels;
  for (Lock lock(mutex_); !stopping_ || !in_flight_.empty() || !channels_.empty();) {
    has_news_ = false;
    channels = channels_;
    Step step = Step::kAdvanced;
    {
      const Unlocked unlocked(lock);
      try {
        step = visit_all(channels);
      } catch (...) {
        break_down(std::current_exception());
      }
      channels.clear();
    }
    const auto woken = [&] { return has_news_; };
    if (step == Step::kAdvanced) {
      pause = kShortestPause;
    } else if (step == Step::kNeedsSlot) {
      woken_.wait_for(lock, pause, woken);
      pause = std::min(2 * pause, kLongestPause);
    } else if (!fault_ && slots_.has_spare()) {
      woken_.wait_for(lock, std::chrono::milliseconds(kIdleLifetime) / 4, woken);
    } else if (!stopping_ || !channels_.empty()) {
      woken_.wait(lock, woken);
    }
  }
}

// Gives the next lane that has work one piece. With none, waits for the oldest piece instead.
Uploader::Step Uploader::visit_all(const std::vector<std::shared_ptr<Channel>>& channels) {
  Step outcome = Step::kIdle;
  for (std::size_t i = 0; i < channels.size() && in_flight_.size() < kPiecesInFlight; ++i) {
    outcome = std::max(outcome, visit(channels[turn_++ % channels.size()]));
    if (outcome == Step::kAdvanced) return outcome;
  }
  if (!in_flight_.empty()) {
    retire_piece();
    return Step::kAdvanced;
  }
  if (outcome == Step::kIdle && !fault_) {
    slots_.reclaim();
    slots_.shed(worth_keeping(recent_demand_.including(slot_demand())), kIdleLifetime);
  }
  return outcome;
}

Uploader::Step Uploader::visit(const std::shared_ptr<Channel>& channel) {
  auto& job = channel->current;
  Lock lock(mutex_);
  if (channel->closed) {
    std::erase(channels_, channel);
    lock.unlock();
    job.reset();
    return Step::kAdvanced;
  }
  if (fault_ && !std::exchange(channel->knows_fault, true)) {  // even if it was opened afterwards
    lock.unlock();
    channel->client.faulted(fault_);
    return Step::kAdvanced;
  }
  if (job && job->ticket < channel->first) {  // the consumer has given up on it
    channel->stalled = false;
    lock.unlock();
    job.reset();
    return Step::kAdvanced;
  }
  if (channel->stalled) return Step::kIdle;
  if (!job) {
    auto& queued = channel->queued;
    if (queued.empty() || queued.front().ticket >= channel->first + channel->window) {
      return Step::kIdle;
    }
    job = std::move(queued.front());
    queued.pop_front();
  }
  lock.unlock();

  std::exception_ptr error = fault_ ? fault_ : job->staged->error();
  try {
    if (!error && !job->staged->slot) {
      if (const Step step = take_slot(*channel, *job); step != Step::kAdvanced) return step;
    }
  } catch (const OutOfMemory&) {
    error = std::current_exception();
  }
  if (!error) {
    StagedBatch& staged = *job->staged;
    if (job->transfer == staged.transfers.size()) {
      convert_piece(*channel, *job);
    } else if (!send_piece(*channel, *job)) {
      return Step::kIdle;
    }
    if (job->transfer < staged.transfers.size() || job->conversion < staged.conversions.size()) {
      return Step::kAdvanced;
    }
    staged.transfers.clear();
    staged.conversions.clear();
  }

  const std::uint64_t ticket = job->ticket;
  if (error && !fault_) {
    lock.lock();
    channel->stalled = true;
    lock.unlock();
  } else {
    job.reset();
  }
  if (!error && channel->client.settle) {
    in_flight_.back().settles = channel;
    in_flight_.back().ticket = ticket;
  } else {
    channel->client.answer(ticket, error);
  }
  return Step::kAdvanced;
}

// A lane has one slot more than its window, for the batch that the consumer's stream has yet to
// read. A host that runs far ahead of the device waits here, instead of filling it with slots.
Uploader::Step Uploader::take_slot(Channel& channel, Job& job) {
  const std::size_t bytes = job.staged->slot_bytes;
  slots_.reclaim();
  std::size_t ahead = 0;
  {
    const Lock lock(mutex_);
    ahead = job.ticket - channel.first;
    if (ahead + *channel.draining > channel.window) return Step::kNeedsSlot;
  }
  channel.largest = std::max(channel.largest, buffer_size_for(bytes));
  const std::size_t allocations = slots_.allocations();
  const bool had_spare = slots_.has_spare();  // which may be freed just after a failed attempt
  job.staged->slot = slots_.acquire(bytes, channel.draining);
  if (slots_.allocations() > allocations) slots_.shed(worth_keeping(slot_demand()), {});
  if (job.staged->slot) return Step::kAdvanced;

  // On a nearly full device, make do with the slots that there are, the last epoch's included.
  if (had_spare || slots_.has_spare()) return Step::kNeedsSlot;
  // A producer may be waiting for a settled batch, so that one cannot wait for the consumer.
  if (ahead > 0 && !channel.client.settle) return Step::kIdle;
  refuse(channel.client.operation, bytes);
}

void Uploader::make_room() {
  slots_.reclaim();
  slots_.shed(0, {});
  FrameworkCaches::release(gpu_.index());
  gpu_.releaser().await_idle();
}

std::shared_ptr<Slot> Uploader::lend_slot(std::string_view operation, std::size_t bytes) {
  slots_.reclaim();
  const auto account = std::make_shared<std::atomic<std::size_t>>(0);
  if (auto slot = slots_.acquire(bytes, account)) return slot;
  make_room();
  auto slot = slots_.acquire(bytes, account);
  if (!slot) refuse(operation, bytes);
  return slot;
}

void Uploader::refuse(std::string_view operation, std::size_t bytes) const {
  throw OutOfMemory(
      operation,
      concat(gpu_.name(), " has no room for a batch of ", format_size(bytes),
             ". Batches on their way lie outside the framework's allocator, so leave them some "
             "memory: use smaller batches, call torch.cuda.empty_cache(), or cap the framework's "
             "share (torch.cuda.set_per_process_memory_fraction, XLA_PYTHON_CLIENT_MEM_FRACTION, "
             "TF_FORCE_GPU_ALLOW_GROWTH, CUPY_GPU_MEMORY_LIMIT)."));
}

// Enqueues up to one piece of what is filled. False if nothing is.
bool Uploader::send_piece(Channel& channel, Job& job) {
  StagedBatch& staged = *job.staged;
  std::size_t budget = std::min(kPieceBytes, staged.filled.load() - job.sent);
  if (budget == 0) return false;

  const Gpu::Scope scope(gpu_);
  Piece& piece = add_piece(channel);
  piece.clock = staged.transfers[job.transfer].clock;
  while (budget > 0 && job.transfer < staged.transfers.size()) {
    const Transfer& transfer = staged.transfers[job.transfer];
    if (transfer.clock != piece.clock) break;
    const std::byte* from = transfer.from + job.within;
    std::size_t bytes = std::min(budget, transfer.bytes - job.within);
    std::shared_ptr<const void> source = transfer.block ? transfer.block : transfer.borrowed;
    if (transfer.block && !blocks_.pin(*transfer.block, gpu_)) {
      // Without even a ring chunk, the driver does the staging: slower still, and as correct.
      const Lease chunk = blocks_.acquire_ring_chunk(gpu_);
      if (chunk) budget = bytes = std::min(bytes, chunk->size());
      const trace::Range staging(trace::Kind::kStaging, channel.client.counters->subject, bytes);
      if (chunk) {
        from = static_cast<std::byte*>(std::memcpy(chunk->data(), from, bytes));
        source = chunk;
      }
      channel.client.counters->pageable_bytes += bytes;
    }
    piece.sources.push_back(std::move(source));
    begin(piece, bytes);
    gpu_.copy_to_device(staged.slot->address() + transfer.offset + job.within, from, bytes,
                        stream_);
    budget -= bytes;
    job.sent += bytes;
    job.within += bytes;
    if (job.within == transfer.bytes) {
      ++job.transfer;
      job.within = 0;
    }
  }
  end(piece, *staged.slot);
  return true;
}

// A kernel that reads the host takes the bus as a copy does, so it too goes in pieces.
void Uploader::convert_piece(const Channel& channel, Job& job) {
  const Conversion& conversion = job.staged->conversions[job.conversion];
  const DeviceOp& op = *conversion.op;
  Slot& slot = *job.staged->slot;
  const auto rows =
      std::clamp<std::size_t>(kPieceBytes / op.row_bytes(), 1, op.rows() - job.within);

  const Gpu::Scope scope(gpu_);
  Piece& piece = add_piece(channel);
  piece.sources.push_back(conversion.op);
  piece.clock = conversion.clock;
  begin(piece, 0);  // how much it reads over the link is not known here
  op.enqueue(gpu_, stream_, slot.address(), slot.address() + conversion.offset, job.within, rows);
  end(piece, slot);
  job.within += rows;
  if (job.within == op.rows()) {
    ++job.conversion;
    job.within = 0;
  }
}

Uploader::Piece& Uploader::add_piece(const Channel& channel) {
  Piece& piece = in_flight_.emplace_back();
  if (trace::is_on()) {
    piece.span = {.subject = channel.client.counters->subject, .kind = trace::Kind::kUpload};
  }
  return piece;
}

void Uploader::begin(Piece& piece, std::size_t bytes) {
  if (piece.span) piece.span->bytes += bytes;
  if (piece.began || !(piece.clock || piece.span)) return;
  if (piece.span) piece.span->begin = trace::now();
  piece.began = gpu_.record_timed(stream_);
}

void Uploader::end(Piece& piece, Slot& slot) {
  slot.written = piece.done = piece.began ? gpu_.record_timed(stream_) : gpu_.record(stream_);
}

void Uploader::retire_piece() {
  gpu_.sleep_until(in_flight_.front().done);
  record_time(in_flight_.front());
  Piece piece = std::move(in_flight_.front());
  in_flight_.pop_front();
  piece.sources.clear();
  if (piece.settles) piece.settles->client.answer(piece.ticket, nullptr);
}

void Uploader::record_time(const Piece& piece) {
  if (!piece.began) return;
  const trace::Time length = std::llround(gpu_.elapsed(piece.began, piece.done) * 1e9);
  if (piece.clock) *piece.clock += length;
  if (!piece.span || !trace::is_on()) return;
  trace::Span span = *piece.span;
  span.track = trace::this_track();
  span.begin = std::max(span.begin, busy_until_);  // the stream runs one at a time
  span.end = busy_until_ = span.begin + length;
  trace::record(span);
}

void Uploader::break_down(std::exception_ptr error) {
  if (!fault_) fault_ = std::move(error);
  gpu_.drain(stream_);  // a copy with no event behind it may still be reading its source
  for (const Piece& piece : std::exchange(in_flight_, {})) {
    if (piece.settles) piece.settles->client.answer(piece.ticket, fault_);
  }
}

std::size_t Uploader::slot_demand() const {
  const Lock lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& channel : channels_) bytes += (channel->window + 1) * channel->largest;
  return bytes;
}

}  // namespace forebay::detail
