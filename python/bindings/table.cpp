#include "table.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "arrays.hpp"
#include "core/layout.hpp"
#include "forebay/error.hpp"
#include "gil.hpp"
#include "loader.hpp"
#include "table/table.hpp"

namespace forebay::python {
namespace {

using detail::Table;

// Keeps the Python array for as long as any thread or kernel may read it.
class PyTable {
 public:
  PyTable(std::string operation, const nb::object& rows, detail::TableId id, std::optional<int> gpu,
          int method, std::size_t device_cache, nb::handle hot,
          std::pair<std::uintptr_t, std::size_t> allocation)
      : operation_(std::move(operation)), rows_(rows) {
    const TableOptions options{gpu ? Device::cuda(*gpu) : Device::cpu(),
                               static_cast<GatherMethod>(method), device_cache,
                               hot.is_none() ? std::nullopt : std::optional(ids_of(hot))};
    const auto source = rows_of(rows);
    WithoutGil released;
    table_ = Table::open(detail::Runtime::get(), source, {operation_, id}, options,
                         [&] { released.poll(); },
                         {reinterpret_cast<const std::byte*>(allocation.first), allocation.second});
    ending_ = table_->ending();
  }
  PyTable(const PyTable&) = delete;

  ~PyTable() {
    std::ignore = let_go();
    release_rows();
  }

  // Waits until the cache and the pin are given back, unless a batch still needs them.
  void close() {
    const bool was_last = let_go();
    if (was_last && !fork_guard_.inherited()) {
      WithoutGil released;
      while (ending_.wait_for(detail::Wait::kCheckPeriod) != std::future_status::ready) {
        released.poll();
      }
    }
    release_rows();
  }

  void read(nb::handle array, nb::handle target) const {
    const auto table = get();
    const detail::RowIds ids = ids_of(array);
    auto* to = static_cast<std::byte*>(destination_of(target));
    WithoutGil released;
    detail::check_ids(operation_, ids, table->rows().count());
    {
      const detail::Timed timed(table->tally().gather);
      table->read(detail::Runtime::get(), ids, to, {}, [&] { released.poll(); });
    }
    ++table->tally().batches;
    table->tally().rows += ids.size();
  }

  [[nodiscard]] nb::dict stats() const {
    const TableStats stats = get()->stats();
    nb::dict result;
    result["batches"] = stats.batches;
    result["rows"] = stats.rows;
    result["bytes"] = stats.bytes;
    result["hits"] = stats.hits;
    result["bus_bytes"] = stats.bus_bytes;
    result["cached_rows"] = stats.cached_rows;
    result["gather_s"] = stats.gather_s;
    result["upload_s"] = stats.upload_s;
    return result;
  }

  [[nodiscard]] std::shared_ptr<Table> get() const {
    if (!table_) throw Closed(operation_, "the table is closed. Make a new one.");
    return table_;
  }

  [[nodiscard]] const detail::DeviceCache* device_cache() const {
    return table_ ? table_->device_cache() : nullptr;
  }

 private:
  // Whether nothing else held the table.
  bool let_go() {
    const std::weak_ptr<Table> watched = table_;
    if (auto table = std::exchange(table_, nullptr)) {
      const WithoutGil released;
      table->unlist();
      table.reset();
      return watched.expired();
    }
    return false;
  }

  // A paused pipeline may keep the table for any time, so a Python thread waits for its end.
  void release_rows() noexcept {
    nb::object rows = std::move(rows_);
    if (!rows || ending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) return;
    const nb::handle kept = rows.release();  // better leaked than freed under a read
    if (fork_guard_.inherited()) return;
    const nb::error_scope pending;
    try {
      const auto release = nb::cpp_function([kept, ending = ending_] {
        {
          const WithoutGil released;
          ending.wait();
        }
        kept.dec_ref();
      });
      // Unlike `threading`, this takes no lock, so the garbage collector may call it anywhere.
      nb::module_::import_("_thread").attr("start_new_thread")(release, nb::tuple());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the interpreter is exiting
    }
  }

  const detail::ForkGuard fork_guard_;
  std::string operation_;
  nb::object rows_;
  std::shared_ptr<Table> table_;
  std::shared_future<void> ending_;
};

}  // namespace

void bind_table(nb::module_& module) {
  nb::class_<PyTable>(module, "Table")
      .def(nb::init<std::string, const nb::object&, detail::TableId, std::optional<int>, int,
                    std::size_t, nb::handle, std::pair<std::uintptr_t, std::size_t>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg() = std::pair(0, 0))
      .def("id", [](const PyTable& self) { return self.get()->id(); })
      .def("read", &PyTable::read)
      .def("stats", &PyTable::stats)
      .def("close", &PyTable::close)
      .def("is_mapped",
           [](const PyTable& self) {
             return self.device_cache() && self.device_cache()->is_mapped();
           })
      .def("burdens_forks",
           [](const PyTable& self) {
             return self.device_cache() && self.device_cache()->burdens_forks();
           })
      .def("fallback_reason", [](const PyTable& self) {
        return self.device_cache() ? self.device_cache()->fallback_reason() : std::string();
      });

  module.def("check_ids", [](const std::string& operation, nb::handle array, std::size_t rows) {
    const detail::RowIds ids = ids_of(array);
    const WithoutGil released(ids.size_bytes() >= 8 * detail::kBigLeafBytes);
    detail::check_ids(operation, ids, rows);
  });
}

}  // namespace forebay::python
