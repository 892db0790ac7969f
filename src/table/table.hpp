#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/fork.hpp"
#include "forebay/table.hpp"
#include "ops/rows.hpp"
#include "pipeline/reading.hpp"
#include "pipeline/staged_batch.hpp"
#include "table/device_cache.hpp"

namespace forebay::detail {

// Throws OutOfRange, which names the first id that is negative or not below `rows`.
void check_ids(std::string_view operation, RowIds ids, std::size_t rows);

// Adds its own lifetime to a total.
class Timed {
 public:
  explicit Timed(Nanoseconds& total) : total_(total) {}
  Timed(const Timed&) = delete;
  ~Timed() { total_ += std::chrono::nanoseconds(Clock::now() - start_).count(); }

 private:
  Nanoseconds& total_;
  const Clock::time_point start_ = Clock::now();
};

// A feature table, which batches name by its id. Callable from any thread. A forked child can
// still find it and read it, but has nothing of it on a GPU.
class Table {
 public:
  // Atomic, so that a fork leaves no lock held. TableStats explains them.
  struct Tally {
    std::atomic<std::uint64_t> batches = 0;
    std::atomic<std::uint64_t> rows = 0;
    std::atomic<std::uint64_t> hits = 0;
    std::atomic<std::uint64_t> bus_bytes = 0;
    Nanoseconds gather = 0;
    std::shared_ptr<Nanoseconds> upload = std::make_shared<Nanoseconds>(0);
  };

  struct Identity {
    std::string operation;
    TableId id = 0;  // of the table that this one stands for in another process; else it gets one
  };

  // `poll` runs now and then while the cache is filled, and may throw. `allocation` is all of the
  // array that the rows are a slice of, if that is known.
  static std::shared_ptr<Table> open(Runtime& runtime, std::shared_ptr<const Rows> rows,
                                     const Identity& identity, const TableOptions& options,
                                     const std::function<void()>& poll = {},
                                     std::span<const std::byte> allocation = {});
  Table(const Table&) = delete;
  ~Table();

  static std::shared_ptr<Table> find(TableId id);  // null if it is not listed
  // Batches that have found it still get their rows. Whoever lets go of it last, which may be the
  // uploader, then leaves its memory on the GPU to the releaser.
  void unlist();

  // Ready once the table is destroyed, so that neither a thread nor a GPU will read its rows again.
  [[nodiscard]] std::shared_future<void> ending() const { return ending_; }

  // Gathers on the runtime's threads. The ids must be in range. `finished` hears of each piece, on
  // the thread that read it. `poll` runs on the calling thread, every Wait::kCheckPeriod. Either
  // may throw to end the gather.
  void read(Runtime& runtime, RowIds ids, std::byte* to, const ReadPiece& finished = {},
            const std::function<void()>& poll = {}) const;

  // Whether there has been a gather, and the latest one did not wait for storage.
  [[nodiscard]] bool is_warm() const { return heat_ == Heat::kWarm; }

  [[nodiscard]] TableId id() const { return id_; }
  [[nodiscard]] const Rows& rows() const { return *rows_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DeviceCache* device_cache() const;  // null if it has no GPU
  [[nodiscard]] Tally& tally() { return tally_; }
  [[nodiscard]] TableStats stats() const;

 private:
  enum class Heat { kUnknown, kCold, kWarm };

  Table(std::shared_ptr<const Rows> rows, TableId id, Device device);
  static void destroy(Table* table);

  const ForkGuard fork_guard_;
  const std::shared_ptr<const Rows> rows_;
  const TableId id_;
  const Device device_;
  std::unique_ptr<DeviceCache> device_cache_;
  mutable std::atomic<Heat> heat_ = Heat::kUnknown;
  std::atomic<bool> unlisted_ = false;
  Tally tally_;
  std::promise<void> ended_;
  const std::shared_future<void> ending_ = ended_.get_future();
};

}  // namespace forebay::detail
