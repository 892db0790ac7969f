#include "loader.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>
#include <vector>

#include "arrays.hpp"
#include "core/layout.hpp"
#include "gil.hpp"
#include "images.hpp"
#include "lane.hpp"
#include "look_up.hpp"
#include "ops/composed_rows.hpp"
#include "ops/file_rows.hpp"
#include "sources/keyed_sampler.hpp"
#include "sources/native_executor.hpp"
#include "sources/queued_sampler.hpp"
#include "sources/row_source.hpp"
#include "threaded.hpp"
#include "workers/worker_pool.hpp"

namespace forebay::python {
namespace {

using namespace nb::literals;
using detail::KeyedSampler;
using detail::Ticket;

using PyWorkerPool = Threaded<detail::WorkerPool>;

struct PyKeyedSampler {
  std::shared_ptr<const KeyedSampler> sampler;
  std::vector<std::int64_t> indices = {};
};

struct PyQueuedSampler {
  std::shared_ptr<detail::QueuedSampler> sampler;
};

struct PyRows {
  nb::object owner;
  std::shared_ptr<const detail::Rows> rows;
};

struct PyGatherer {
  nb::object sources;  // they outlive the threads
  Threaded<detail::NativeExecutor> executor;
};

std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void bind_keyed_sampler(nb::module_& module) {
  using Number = std::uint64_t;
  nb::class_<PyKeyedSampler>(module, "KeyedSampler")
      .def(
          "__init__",
          [](PyKeyedSampler* self, Number length, Number batch_size, bool shuffle, Number seed,
             bool drop_last, Number rank, Number world_size, bool equal_shards, bool equal_steps,
             Number epoch, Number offset) {
            new (self) PyKeyedSampler{std::make_shared<KeyedSampler>(
                KeyedSampler::Options{length, batch_size, shuffle, seed, drop_last, rank,
                                      world_size, equal_shards, epoch, offset, equal_steps})};
          },
          "length"_a, "batch_size"_a, "shuffle"_a, "seed"_a, "drop_last"_a, "rank"_a,
          "world_size"_a, "equal_shards"_a, "equal_steps"_a, "epoch"_a, "offset"_a)
      .def("start_of",
           [](PyKeyedSampler& self, Number epoch) { return self.sampler->start_of(epoch); })
      .def("offset_at", [](PyKeyedSampler& self, Number epoch,
                           Ticket ticket) { return self.sampler->offset_at(epoch, ticket); })
      .def("count",
           [](PyKeyedSampler& self, Ticket ticket) { return self.sampler->step(ticket).count; })
      .def("task", [](PyKeyedSampler& self, Ticket ticket) {
        const KeyedSampler::Step step = self.sampler->step(ticket);
        self.sampler->pick(step, self.indices);
        const auto seeds = self.sampler->seeds(step);
        return nb::make_tuple(step.epoch, self.indices,
                              nb::make_tuple(seeds[0], seeds[1], seeds[2]));
      });
}

void bind_rows(nb::module_& module) {
  nb::class_<PyRows>(module, "Rows")
      .def_static("in_memory",
                  [](const std::string& operation, const nb::object& array, std::size_t swap_unit) {
                    return PyRows{array, std::make_shared<detail::MemoryRows>(
                                             operation, view_of(array, swap_unit))};
                  })
      .def_static("in_file",
                  [](std::string operation, int file, std::string name, const nb::bytes& header,
                     Shape shape, std::size_t item, std::size_t swap_unit, bool fortran_order,
                     bool page_cache) {
                    using detail::FileRows;
                    detail::Descriptor owned(file);
                    return PyRows{nb::none(), std::make_shared<FileRows>(
                                                  std::move(owned),
                                                  FileRows::Options{
                                                      std::move(operation),
                                                      std::move(name),
                                                      to_string(header),
                                                      {nullptr,
                                                       opaque_dtype(item, swap_unit),
                                                       std::move(shape),
                                                       {},
                                                       swap_unit != 0},
                                                      fortran_order,
                                                      page_cache ? FileRows::Method::kMapped
                                                                 : FileRows::Method::kDropBehind})};
                  })
      .def_static("joined",
                  [](const std::string& operation, const nb::tuple& parts) {
                    std::vector<std::shared_ptr<const detail::Rows>> each;
                    for (const nb::handle part : parts) each.push_back(rows_of(part));
                    return PyRows{parts,
                                  std::make_shared<detail::JoinedRows>(operation, std::move(each))};
                  })
      .def("picked",
           [](nb::pointer_and_handle<PyRows> self, const std::string& operation,
              nb::handle numbers) {
             return PyRows{
                 nb::make_tuple(self.h, numbers),
                 std::make_shared<detail::PickedRows>(operation, self.p->rows, ids_of(numbers))};
           })
      .def("read", [](const PyRows& self, nb::handle array, nb::handle target) {
        const detail::RowIds ids = ids_of(array);
        auto* to = static_cast<std::byte*>(destination_of(target));
        const WithoutGil released;
        self.rows->read(ids, to, ids.size() * self.rows->row_bytes());
      });
}

detail::RowSource::Pick pick_from(nb::handle order) {
  if (nb::isinstance<PyQueuedSampler>(order)) {
    return [sampler = nb::cast<PyQueuedSampler&>(order).sampler](Ticket ticket, auto& ids) {
      sampler->take(ticket, ids);
    };
  }
  return [sampler = nb::cast<PyKeyedSampler&>(order).sampler](Ticket ticket, auto& ids) {
    sampler->pick(sampler->step(ticket), ids);
  };
}

void bind_gatherer(nb::module_& module) {
  nb::class_<PyQueuedSampler>(module, "QueuedSampler")
      .def("__init__",
           [](PyQueuedSampler* self, std::int64_t rows) {
             new (self) PyQueuedSampler{std::make_shared<detail::QueuedSampler>(rows)};
           })
      .def("put", [](PyQueuedSampler& self, Ticket ticket, nb::handle ids) {
        return self.sampler->put(ticket, ids_of(ids));
      });

  nb::class_<PyGatherer>(module, "Gatherer")
      .def("__init__",
           [](PyGatherer* self, nb::handle lane, const nb::tuple& sources,
              const std::vector<bool>& to_device, nb::handle order, std::size_t threads) {
             std::vector<detail::RowSource::Field> fields;
             for (const nb::handle source : sources) {
               fields.push_back({nb::cast<PyRows&>(source).rows, to_device.at(fields.size())});
             }
             auto rows =
                 std::make_shared<detail::RowSource>(std::move(fields), pick_from(order), threads);
             auto executor =
                 std::make_unique<detail::NativeExecutor>(lane_of(lane), std::move(rows), threads);
             new (self) PyGatherer{sources, {lane_of(lane)->operation(), std::move(executor)}};
           })
      .def("help",
           [](PyGatherer& self) {
             WithoutGil released(WithoutGil::kWhenSlow);
             self.executor->help(released.wait());
           })
      .def("stop", [](PyGatherer& self) {
        const WithoutGil released;
        self.executor->stop();
      });
}

void bind_worker_pool(nb::module_& module) {
  nb::class_<PyWorkerPool>(module, "WorkerPool")
      .def("__init__",
           [](PyWorkerPool* self, const std::string& operation, const std::vector<int>& sockets) {
             std::vector<detail::Descriptor> owned(sockets.begin(), sockets.end());
             new (self)
                 PyWorkerPool(operation, std::make_unique<detail::WorkerPool>(
                                             detail::Runtime::get(), operation, std::move(owned)));
           })
      .def("attach", [](PyWorkerPool& self, nb::handle lane,
                        bool in_order) { self->attach(lane_of(lane), in_order); })
      .def("broadcast",
           [](PyWorkerPool& self, const nb::bytes& text) { self->broadcast(to_string(text)); })
      .def("fill", [](PyWorkerPool& self, std::size_t least) { self->fill(least); })
      .def("submit", [](PyWorkerPool& self, std::size_t number, std::size_t worker,
                        const nb::bytes& text) { self->submit(number, worker, to_string(text)); })
      .def("answers", [](PyWorkerPool& self) { return self->answers(); })
      .def("lost", [](PyWorkerPool& self) { return self->lost(); })
      .def("close", [](PyWorkerPool& self) {
        const WithoutGil released;
        self->close();
      });
}

}  // namespace

const std::shared_ptr<const KeyedSampler>& sampler_of(nb::handle sampler) {
  return nb::cast<PyKeyedSampler&>(sampler).sampler;
}

const std::shared_ptr<const detail::Rows>& rows_of(nb::handle rows) {
  return nb::cast<PyRows&>(rows).rows;
}

detail::RowIds ids_of(nb::handle array) {
  const ArrayView view = view_of(array, 0);
  if (view.shape.size() != 1 || view.dtype.bytes != 8 ||
      (view.shape[0] > 0 && !detail::is_dense(view))) {
    throw nb::value_error("row numbers must be a dense vector of int64");
  }
  return {static_cast<const std::int64_t*>(view.data), static_cast<std::size_t>(view.shape[0])};
}

void bind_loader(nb::module_& module) {
  bind_keyed_sampler(module);
  bind_rows(module);
  module.def("look_up", &look_up);
  bind_gatherer(module);
  bind_worker_pool(module);
  bind_images(module);
}

}  // namespace forebay::python
