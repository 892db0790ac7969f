#include "table/deferred.hpp"

#include <algorithm>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/layout.hpp"
#include "forebay/error.hpp"
#include "table/table.hpp"

namespace forebay::detail {
namespace {

// Writes the kernel's code for each id, and moves the ids that miss the cache to the front. A miss
// is coded as its id if the kernel reads the table, or else as its place among the misses.
template <class Code>
std::size_t encode_ids(const HotRows& hot, std::span<std::int64_t> ids, bool direct, Code* codes) {
  static_assert(HotRows::kCold == -1);
  std::int64_t misses = 0;
  for (const std::int64_t id : ids) {
    const std::int64_t place = hot.place_of(id);
    const std::int64_t missed = place == HotRows::kCold ? 1 : 0;
    *codes++ = static_cast<Code>(missed * (direct ? id : misses) - place - 1);  // with no branch
    ids[misses] = id;
    misses += missed;
  }
  return misses;
}

// Rows of a table, which are stored in the slot as a code each, and the misses if they are staged.
class GatherOp final : public DeviceOp {
 public:
  // The job's `codes` is an offset in the slot, and so is `far` with `far_in_slot`.
  GatherOp(std::shared_ptr<const Table> table, const DeviceGather& job, bool far_in_slot)
      : table_(std::move(table)), job_(job), far_in_slot_(far_in_slot) {}

  [[nodiscard]] std::size_t rows() const override { return job_.count; }
  [[nodiscard]] std::size_t row_bytes() const override { return job_.row_bytes; }

  void enqueue(Gpu& gpu, Stream stream, DeviceAddress slot, DeviceAddress to, std::size_t first,
               std::size_t count) const override {
    DeviceGather part = job_;
    part.count = count;
    part.to = to + first * part.row_bytes;
    part.codes += slot + first * part.code_bytes;
    if (far_in_slot_) part.far += slot;
    gpu.gather(part, stream);
  }

 private:
  std::shared_ptr<const Table> table_;  // the kernel reads its cache and its pinned rows
  DeviceGather job_;
  bool far_in_slot_;
};

// Tells the uploader how far a staged batch is filled, as pieces finish in any order.
class FillTracker {
 public:
  FillTracker(StagedBatch& staged, Uploader& uploader, std::size_t ready)
      : staged_(staged), uploader_(uploader), ready_(ready), told_(ready) {
    staged_.filled = ready;
  }

  void add(std::size_t begin, std::size_t bytes) {
    const Lock lock(mutex_);
    early_.emplace(begin, bytes);
    for (auto next = early_.begin(); next != early_.end() && next->first == ready_;) {
      ready_ += next->second;
      next = early_.erase(next);
    }
    if (ready_ - told_ >= Uploader::kPieceBytes) tell(told_ += Uploader::kPieceBytes);
  }

  void finish() { tell(SIZE_MAX); }

  void abandon(std::exception_ptr error) {
    staged_.abandon(std::move(error));
    uploader_.wake();
  }

 private:
  void tell(std::size_t bytes) {
    staged_.filled = bytes;
    uploader_.wake();
  }

  StagedBatch& staged_;
  Uploader& uploader_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> early_;
  std::size_t ready_;
  std::size_t told_;
};

// One staged batch's deferred leaves. On the device, a leaf's rows either arrive as they are, or
// are put together by the kernel from codes and staged misses, which follow the leaf in the slot.
class DeferredRows {
 public:
  DeferredRows(Lane& lane, std::shared_ptr<StagedBatch> staged)
      : lane_(lane), blocks_(lane), staged_(std::move(staged)), expected_(staged_->slot_bytes) {
    for (const Leaf& leaf : staged_->leaves) expected_ += leaf.on_device ? 0 : leaf.bytes;
    for (Leaf& leaf : staged_->leaves) {
      if (leaf.deferral.table != 0) plan(leaf);
    }
  }

  void commit(Ticket ticket, const std::function<void()>& poll) {
    std::size_t ready = 0;
    for (const Transfer& transfer : staged_->transfers) ready += transfer.bytes;
    std::size_t trailing = 0;
    for (const Lookup& lookup : lookups_) {
      if (!lookup.upload) continue;
      staged_->transfers.push_back(*lookup.upload);
      trailing += lookup.upload->bytes;
    }
    // Nobody can interrupt the reads of a committed batch, so they must not wait for storage.
    const auto may_wait = [](const Lookup& lookup) {
      return lookup.upload && !(lookup.table->rows().dense_rows() && lookup.table->is_warm());
    };
    const bool early = trailing > Uploader::kPieceBytes && lane_.shards() == 1 &&
                       std::ranges::none_of(lookups_, may_wait);
    for (const Lookup& lookup : lookups_) {
      if (early && lookup.upload) continue;
      read(lookup, [&](std::size_t /*first*/, std::size_t /*count*/) { lane_.check_open(); }, poll);
    }
    for (const Lookup& lookup : lookups_) count(lookup);
    if (!early) return lane_.commit(ticket, std::move(staged_));

    FillTracker tracker(*staged_, lane_.uploader(), ready);
    lane_.commit(ticket, staged_);
    try {
      follow(tracker, ready);
    } catch (...) {  // such as a mapped file that has shrunk
      tracker.abandon(std::current_exception());
    }
  }

 private:
  struct Lookup {
    std::shared_ptr<Table> table;
    Lease holds_ids;
    std::size_t rows = 0;
    std::size_t hits = 0;
    std::size_t bus_bytes = 0;
    std::span<std::int64_t> ids = {};  // of the rows that the host gathers,
    Lease block = nullptr;             // into this
    std::optional<Transfer> upload = std::nullopt;
  };

  void plan(Leaf& leaf) {
    const Deferral deferral = leaf.deferral;
    Lookup& lookup = lookups_.emplace_back(Lookup{Table::find(deferral.table), leaf.block});
    if (!lookup.table) {
      // Not Closed, which would say that the lane is.
      throw Error(lane_.operation(),
                  "the batch has rows of a FeatureTable that is closed, or that this process does "
                  "not have. Keep the table open while its rows are loaded.");
    }
    const Timed timed(lookup.table->tally().gather);
    const Rows& rows = lookup.table->rows();
    lookup.rows = leaf.bytes / sizeof(std::int64_t);
    lookup.ids = {static_cast<std::int64_t*>(staged_->data(leaf)), lookup.rows};
    check_ids(lane_.operation(), lookup.ids, rows.count());

    Shape shape = std::move(leaf.shape);
    shape.insert(shape.end(), rows.shape().begin() + 1, rows.shape().end());
    const std::size_t bytes =
        dense_bytes(lane_.operation(), {.bytes = rows.row_bytes()}, {std::ssize(lookup.ids)});
    leaf = {rows.dtype(), std::move(shape), bytes, deferral.to_device};
    if (bytes == 0) return;
    if (!leaf.on_device) {
      leaf.block = lookup.block = acquire(bytes, Bound::kHost);
      return;
    }
    leaf.offset = reserve(bytes);
    if (!plan_kernel(lookup, leaf.offset, deferral.ids_from_device)) stage_to(lookup, leaf.offset);
  }

  // False if there is nothing for a kernel to do.
  bool plan_kernel(Lookup& lookup, std::size_t to, bool ids_from_device) {
    Table& table = *lookup.table;
    DeviceCache* device_cache = table.device_cache();
    if (device_cache == nullptr || lane_.shards() > 1 || lane_.device() != table.device())
      return false;
    DeviceGather job = device_cache->sources(ids_from_device);
    const bool direct = job.far != 0;
    if (!direct && job.near_rows == 0) return false;

    const bool is_short = std::max(lookup.rows, table.rows().count()) <= INT32_MAX;
    job.count = lookup.rows;
    job.code_bytes = is_short ? sizeof(std::int32_t) : sizeof(std::int64_t);
    const std::size_t code_bytes = job.count * job.code_bytes;
    const Lease codes = acquire(code_bytes, Bound::kDevice);
    const auto encode = [&]<class Code>(Code /*type*/) {
      return encode_ids(device_cache->hot(), lookup.ids, direct,
                        reinterpret_cast<Code*>(codes->data()));
    };
    const std::size_t misses = is_short ? encode(std::int32_t{}) : encode(std::int64_t{});
    lookup.hits = lookup.rows - misses;
    if (!direct && lookup.hits == 0) return false;

    job.codes = reserve(code_bytes);
    staged_->transfers.push_back(transfer_of(lookup, codes, code_bytes, job.codes));
    lookup.bus_bytes = code_bytes + (direct ? misses * job.row_bytes : 0);
    lookup.ids = lookup.ids.first(direct ? 0 : misses);
    if (!lookup.ids.empty()) {
      job.far = reserve(misses * job.row_bytes);
      job.far_step = static_cast<std::ptrdiff_t>(job.row_bytes);
      job.far_rows = misses;
      stage_to(lookup, job.far);
    }
    staged_->conversions.push_back(
        {std::make_shared<GatherOp>(lookup.table, job, !direct), to, table.tally().upload});
    return true;
  }

  void stage_to(Lookup& lookup, std::size_t offset) {
    const std::size_t bytes = lookup.ids.size() * lookup.table->rows().row_bytes();
    lookup.block = acquire(bytes, Bound::kDevice);
    lookup.upload = transfer_of(lookup, lookup.block, bytes, offset);
    lookup.bus_bytes += bytes;
  }

  static Transfer transfer_of(const Lookup& lookup, const Lease& block, std::size_t bytes,
                              std::size_t offset) {
    return {block->data(), bytes, offset, block, nullptr, lookup.table->tally().upload};
  }

  Lease acquire(std::size_t bytes, Bound bound) {
    blocks_.expect(expected_ += buffer_size_for(bytes));
    return blocks_.acquire(bytes, bound);
  }

  std::size_t reserve(std::size_t bytes) {
    const std::size_t offset = round_up(staged_->slot_bytes, kLeafAlignment);
    staged_->slot_bytes = offset + bytes;
    return offset;
  }

  void read(const Lookup& lookup, const ReadPiece& finished,
            const std::function<void()>& poll = {}) {
    if (!lookup.block) return;
    const Timed timed(lookup.table->tally().gather);
    lookup.table->read(lane_.runtime(), lookup.ids, lookup.block->data(), finished, poll);
    lane_.counters().copied_bytes += lookup.ids.size() * lookup.table->rows().row_bytes();
  }

  // `begin` is where the first of these uploads starts, among the staged batch's transfers.
  void follow(FillTracker& tracker, std::size_t begin) {
    for (const Lookup& lookup : lookups_) {
      if (!lookup.upload) continue;
      const std::size_t width = lookup.table->rows().row_bytes();
      read(lookup, [&](std::size_t first, std::size_t count) {
        tracker.add(begin + first * width, count * width);
      });
      begin += lookup.upload->bytes;
    }
    tracker.finish();
  }

  static void count(const Lookup& lookup) {
    Table::Tally& tally = lookup.table->tally();
    ++tally.batches;
    tally.rows += lookup.rows;
    tally.hits += lookup.hits;
    tally.bus_bytes += lookup.bus_bytes;
  }

  Lane& lane_;
  LaneBlocks blocks_;
  std::shared_ptr<StagedBatch> staged_;
  std::size_t expected_;  // bytes of blocks
  std::vector<Lookup> lookups_;
};

}  // namespace

bool has_deferred_rows(const StagedBatch& staged) {
  return std::ranges::any_of(staged.leaves,
                             [](const Leaf& leaf) { return leaf.deferral.table != 0; });
}

void commit_with_rows(Lane& lane, Ticket ticket, std::shared_ptr<StagedBatch> staged,
                      const std::function<void()>& poll) {
  if (!has_deferred_rows(*staged)) return lane.commit(ticket, std::move(staged));
  lane.check_open();
  const Stopwatch::Interval copying(lane.counters().copy, trace::Kind::kTableRows);
  DeferredRows(lane, std::move(staged)).commit(ticket, poll);
}

}  // namespace forebay::detail
