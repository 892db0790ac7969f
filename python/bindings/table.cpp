#include "table.hpp"

#include <nanobind/stl/optional.h>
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
#include "pipeline/table/table.hpp"

namespace forebay::python {
namespace {

using detail::Table;

// Keeps the Python array for as long as any thread or kernel may read it.
class PyTable {
 public:
  PyTable(std::string operation, const nb::object& rows, detail::TableId id, std::optional<int> gpu,
          int method, std::size_t device_cache, nb::handle hot)
      : operation_(std::move(operation)), rows_(rows) {
    const TableOptions options{gpu ? Device::cuda(*gpu) : Device::cpu(),
                               static_cast<GatherMethod>(method), device_cache,
                               hot.is_none() ? std::nullopt : std::optional(ids_of(hot))};
    const auto source = rows_of(rows);
    WithoutGil released;
    table_ = Table::open(detail::Runtime::get(), source, {operation_, id}, options,
                         [&] { released.poll(); });
    ending_ = table_->ending();
  }
  PyTable(const PyTable&) = delete;

  ~PyTable() {
    close();
    rows_.release();  // if it is still here, it is better leaked than freed under a read
  }

  void close() {
    constexpr std::chrono::seconds kPatience{1};
    auto table = std::exchange(table_, nullptr);
    bool ended = false;
    {
      const WithoutGil released;
      if (table) table->unlist();
      table.reset();
      const auto patience = birthplace_.inherited() ? std::chrono::seconds{0} : kPatience;
      ended = ending_.wait_for(patience) == std::future_status::ready;
    }
    if (ended) rows_.reset();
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

  [[nodiscard]] const detail::Residence* residence() const {
    return table_ ? table_->residence() : nullptr;
  }

 private:
  const detail::Birthplace birthplace_;
  std::string operation_;
  nb::object rows_;
  std::shared_ptr<Table> table_;
  std::shared_future<void> ending_;
};

}  // namespace

void bind_table(nb::module_& module) {
  nb::class_<PyTable>(module, "Table")
      .def(nb::init<std::string, const nb::object&, detail::TableId, std::optional<int>, int,
                    std::size_t, nb::handle>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("id", [](const PyTable& self) { return self.get()->id(); })
      .def("read", &PyTable::read)
      .def("stats", &PyTable::stats)
      .def("close", &PyTable::close)
      .def("is_mapped",
           [](const PyTable& self) { return self.residence() && self.residence()->is_mapped(); })
      .def(
          "burdens_forks",
          [](const PyTable& self) { return self.residence() && self.residence()->burdens_forks(); })
      .def("fallback_reason", [](const PyTable& self) {
        return self.residence() ? self.residence()->fallback_reason() : std::string();
      });

  module.def("check_ids", [](const std::string& operation, nb::handle array, std::size_t rows) {
    const detail::RowIds ids = ids_of(array);
    const WithoutGil released(ids.size_bytes() >= 8 * detail::kBigLeafBytes);
    detail::check_ids(operation, ids, rows);
  });
}

}  // namespace forebay::python
