#include "table/table.hpp"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "core/layout.hpp"
#include "core/text.hpp"
#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

// A piece takes some tens of microseconds. A narrow row costs as much as a line.
constexpr std::size_t kTablePieceBytes = std::size_t{512} << 10U;
constexpr std::size_t kMinRowCost = 64;

// Unlike the runtime, a forked child keeps this. It is never destroyed.
class Directory {
 public:
  static Directory& get() {
    static auto* const directory = new Directory;
    return *directory;
  }

  std::mutex mutex;
  std::map<TableId, std::pair<const Table*, std::weak_ptr<Table>>> tables;

 private:
  Directory() {
    const auto unlock = [] { get().mutex.unlock(); };
    pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
  }
};

// Random, so that a table made in a worker is never taken for one of the parent's.
TableId new_table_id() {
  std::random_device entropy;
  return std::uniform_int_distribution<TableId>(1)(entropy);
}

}  // namespace

void check_ids(std::string_view operation, RowIds ids, std::size_t rows) {
  // One of the two is negative for a bad id. In this form the loop is vectorised.
  std::uint64_t signs = 0;
  for (const std::int64_t id : ids) {
    signs |= static_cast<std::uint64_t>(id) | (rows - 1 - static_cast<std::uint64_t>(id));
  }
  if (static_cast<std::int64_t>(signs) >= 0) return;
  const auto bad =
      std::ranges::find_if(ids, [&](auto id) { return static_cast<std::uint64_t>(id) >= rows; });
  if (bad == ids.end()) return;
  throw OutOfRange(operation,
                   concat("id ", *bad, ", at position ", bad - ids.begin(),
                          ", is out of range for a table of ", rows, rows == 1 ? " row." : " rows.",
                          *bad < 0 ? " Ids do not count from the end; replace any padding by an id."
                                   : " Check that the ids are this table's."));
}

std::shared_ptr<Table> Table::open(Runtime& runtime, std::shared_ptr<const Rows> rows,
                                   const Identity& identity, const TableOptions& options,
                                   const std::function<void()>& poll,
                                   std::span<const std::byte> allocation) {
  if (options.hot) check_ids(concat(identity.operation, ": hot"), *options.hot, rows->count());
  const TableId id = identity.id != 0 ? identity.id : new_table_id();
  std::shared_ptr<Table> table(new Table(std::move(rows), id, options.device), &destroy);
  if (options.device.is_cuda()) {
    const auto read = [&](RowIds ids, std::byte* to) {
      if (poll) poll();
      table->read(runtime, ids, to, {}, poll);
    };
    table->device_cache_ = std::make_unique<DeviceCache>(runtime, identity.operation, table->rows(),
                                                         options, read, allocation);
  }
  Directory& directory = Directory::get();
  const Lock lock(directory.mutex);
  directory.tables[id] = {table.get(), table};
  return table;
}

Table::Table(std::shared_ptr<const Rows> rows, TableId id, Device device)
    : rows_(std::move(rows)), id_(id), device_(device) {}

void Table::destroy(Table* table) {
  const DeviceCache* device_cache = table->unlisted_ ? table->device_cache() : nullptr;
  if (Releaser* releaser = device_cache != nullptr ? device_cache->releaser() : nullptr) {
    releaser->post([table] { delete table; });
  } else {
    delete table;
  }
}

Table::~Table() {
  unlist();
  // NOLINTNEXTLINE(bugprone-unused-return-value): it is the parent's
  if (fork_guard_.inherited()) std::ignore = device_cache_.release();
  device_cache_.reset();
  ended_.set_value();
}

std::shared_ptr<Table> Table::find(TableId id) {
  Directory& directory = Directory::get();
  const Lock lock(directory.mutex);
  const auto found = directory.tables.find(id);
  return found == directory.tables.end() ? nullptr : found->second.second.lock();
}

void Table::unlist() {
  unlisted_ = true;
  Directory& directory = Directory::get();
  const Lock lock(directory.mutex);
  const auto found = directory.tables.find(id_);
  if (found != directory.tables.end() && found->second.first == this) directory.tables.erase(found);
}

void Table::read(Runtime& runtime, RowIds ids, std::byte* to, const ReadPiece& finished,
                 const std::function<void()>& poll) const {
  const std::size_t width = rows_->row_bytes();
  if (width == 0 || ids.empty()) return;
  const auto caller = std::this_thread::get_id();
  auto polled = poll ? Clock::now() : Clock::time_point();
  const std::size_t most = divide_up(kTablePieceBytes, std::max(width, kMinRowCost));
  const auto read_piece = [&](std::size_t first, std::size_t count) {
    rows_->read(ids.subspan(first, count), to + first * width, ids.size() * width);
    if (finished) finished(first, count);
    if (poll && std::this_thread::get_id() == caller &&
        Clock::now() - polled >= Wait::kCheckPeriod) {
      poll();
      polled = Clock::now();
    }
  };
  const bool cold = heat_ == Heat::kCold || rows_->bypasses_cache();
  heat_ = read_in_pieces(runtime, ids.size(), most, cold, read_piece) ? Heat::kCold : Heat::kWarm;
}

DeviceCache* Table::device_cache() const {
  return fork_guard_.inherited() ? nullptr : device_cache_.get();
}

TableStats Table::stats() const {
  const auto seconds = [](const Nanoseconds& time) { return static_cast<double>(time) / 1e9; };
  const std::uint64_t rows = tally_.rows;
  return {.batches = tally_.batches,
          .rows = rows,
          .bytes = rows * rows_->row_bytes(),
          .hits = tally_.hits,
          .bus_bytes = tally_.bus_bytes,
          .cached_rows = device_cache() != nullptr ? device_cache_->hot().size() : 0,
          .gather_s = seconds(tally_.gather),
          .upload_s = seconds(*tally_.upload)};
}

}  // namespace forebay::detail
