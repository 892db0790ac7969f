#include "lane.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <utility>
#include <vector>

#include "arrays.hpp"
#include "borrowed.hpp"
#include "core/layout.hpp"
#include "core/system.hpp"
#include "gil.hpp"
#include "pipeline/lane.hpp"
#include "pipeline/stage.hpp"
#include "stats.hpp"

namespace forebay::python {
namespace {

using namespace nb::literals;
using detail::Ticket;

struct PyCounters {
  explicit PyCounters(std::string name) : operation(std::move(name)) {}

  [[nodiscard]] nb::dict read() const {
    birthplace.check(operation);
    return to_dict(counters->read());
  }

  std::string operation;
  detail::Birthplace birthplace;
  std::shared_ptr<detail::Counters> counters = std::make_shared<detail::Counters>();
};

// Stands in the lane for a Python exception, which native threads must not hold.
struct PythonFailure {
  Ticket ticket;
};

// A lane with one producer and one consumer, both in Python.
class PyLane {
 public:
  PyLane(const PyCounters& counters, std::optional<int> gpu, std::size_t depth, bool inline_source)
      : inline_source_(inline_source), on_demand_(depth == 0) {
    counters.birthplace.check(counters.operation);
    const WithoutGil released(gpu.has_value());
    lane_ = detail::Lane::open(detail::Runtime::get(),
                               {.operation = counters.operation,
                                .device = gpu ? Device::cuda(*gpu) : Device::cpu(),
                                .depth = depth,
                                .settle = inline_source,
                                .counters = counters.counters});
  }
  PyLane(const PyLane&) = delete;

  ~PyLane() {
    if (lane_->inherited()) {
      // NOLINTBEGIN(bugprone-unused-return-value): the parent's clocks, and its thread
      std::ignore = turn_.release();
      std::ignore = producer_tether_.release();
      // NOLINTEND(bugprone-unused-return-value)
    } else {
      close();
    }
  }

  Ticket claim() {
    if (!turn_) {
      Ticket ticket = 0;
      {
        const Parked parked(*this);
        WithoutGil released(WithoutGil::kWhenSlow);
        ticket = lane_->claim(released.wait());
      }
      turn_ = std::make_unique<Turn>(ticket);
    }
    turn_->making.emplace(lane_->counters().source);
    if (inline_source_) turn_->waiting.emplace(lane_->counters().consumer_wait);
    return turn_->ticket;
  }

  void put(const nb::list& arrays, const nb::list& modes, bool borrow) {
    const Ticket ticket = held();
    turn_->making.reset();
    std::vector<detail::Input> inputs;
    inputs.reserve(arrays.size());
    std::size_t bytes = 0;
    bool to_device = false;
    for (const nb::handle array : arrays) {
      const auto mode = nb::borrow<nb::tuple>(modes[inputs.size()]);
      inputs.push_back({view_of(array, nb::cast<std::size_t>(mode[0])), nb::cast<bool>(mode[1])});
      bytes += detail::dense_bytes(lane_->operation(), inputs.back().view);
      to_device |= inputs.back().to_device;
    }
    const bool big = bytes >= detail::kBigLeafBytes;
    if (borrow && to_device && big) {
      const auto token = borrowed_.hold(arrays);
      for (auto& input : inputs) input.borrowed = token;
    }
    {
      const bool starts_gpu = to_device && !std::exchange(gpu_started_, true);
      const WithoutGil released(big || starts_gpu);
      detail::stage(*lane_, ticket, inputs);
    }
    turn_.reset();
  }

  void fail() {
    const Ticket ticket = held();
    lane_->fail(ticket, std::make_exception_ptr(PythonFailure{ticket}));
    turn_.reset();
  }

  void finish() {
    lane_->finish(held());
    turn_.reset();
  }

  void stop_clocks() {
    if (!turn_) return;
    turn_->making.reset();
    turn_->waiting.reset();
  }

  [[nodiscard]] bool needs_batch() const { return lane_->can_claim() || turn_; }

  std::optional<Ticket> front() {
    borrowed_.drop_returned();
    // On demand the two threads only ever take turns. Sharing a core spares them waking an idle
    // one twice a step, with cold caches. Neither runs the user's code while tethered.
    std::optional<detail::CpuTether> own_tether;
    if (on_demand_ && parked_ && !producer_tether_ && !lane_->has_front()) {
      const int cpu = sched_getcpu();
      own_tether.emplace(pthread_self(), cpu);
      producer_tether_ = std::make_unique<detail::CpuTether>(*parked_, cpu);
    }
    try {
      WithoutGil released(WithoutGil::kWhenSlow);
      const auto first = lane_->front(released.wait());
      return first ? std::optional(first->ticket) : std::nullopt;
    } catch (const PythonFailure& failure) {
      return failure.ticket;
    }
  }

  Memory share(std::size_t index) {
    const auto parcel = front_parcel();
    const detail::Leaf& leaf = parcel->leaves.at(index);
    return {leaf.block, static_cast<std::byte*>(parcel->data(leaf)), leaf.bytes};
  }

  void hand_over(const nb::list& targets, std::uintptr_t stream) {
    const auto parcel = front_parcel();
    std::vector<void*> to(parcel->leaves.size());
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < to.size(); ++i) {
      to[i] = destination_of(targets[i]);
      if (to[i] != nullptr) bytes += parcel->leaves[i].bytes;
    }
    const WithoutGil released(parcel->slot || bytes >= detail::kBigLeafBytes);
    detail::hand_over(lane_->operation(), parcel, to, reinterpret_cast<Stream>(stream),
                      lane_->runtime().threads());
  }

  void set_depth(std::size_t depth) {
    lane_->set_depth(depth);
    on_demand_ = depth == 0;
  }

  void close() {
    lane_->close();
    borrowed_.await_all(std::chrono::seconds(1));
  }

  [[nodiscard]] detail::Lane& lane() const { return *lane_; }

 private:
  // The ticket that the producer holds, and the clocks that run meanwhile.
  struct Turn {
    explicit Turn(Ticket claimed) : ticket(claimed) {}
    Ticket ticket;
    std::optional<detail::Stopwatch::Interval> making;
    std::optional<detail::Stopwatch::Interval> waiting;
  };

  // Marks the producer as asleep in claim(). Begins and ends under the GIL.
  class Parked {
   public:
    explicit Parked(PyLane& owner) : owner_(owner) { owner_.parked_ = pthread_self(); }
    Parked(const Parked&) = delete;
    ~Parked() {
      owner_.parked_.reset();
      owner_.producer_tether_.reset();
    }

   private:
    PyLane& owner_;
  };

  [[nodiscard]] Ticket held() const {
    if (!turn_) throw nb::value_error("no ticket is claimed");
    return turn_->ticket;
  }

  [[nodiscard]] std::shared_ptr<const detail::Parcel> front_parcel() const {
    auto first = lane_->front(detail::Wait(detail::Seconds(0)));
    if (!first) throw nb::index_error("the lane has ended");
    return std::move(first->parcel);
  }

  std::shared_ptr<detail::Lane> lane_;
  bool inline_source_;
  bool on_demand_;
  bool gpu_started_ = false;
  std::optional<pthread_t> parked_;
  std::unique_ptr<detail::CpuTether> producer_tether_;
  std::unique_ptr<Turn> turn_;
  Borrowed borrowed_;
};

}  // namespace

void bind_lane(nb::module_& module) {
  nb::class_<PyCounters>(module, "Counters")
      .def(nb::init<std::string>(), "operation"_a)
      .def("read", &PyCounters::read);

  nb::class_<PyLane>(module, "Lane")
      .def(nb::init<const PyCounters&, std::optional<int>, std::size_t, bool>(), "counters"_a,
           "gpu"_a.none(), "depth"_a, "inline"_a)
      .def("claim", &PyLane::claim)
      .def("put", &PyLane::put)
      .def("fail", &PyLane::fail)
      .def("finish", &PyLane::finish)
      .def("stop_clocks", &PyLane::stop_clocks)
      .def("front", &PyLane::front)
      .def("share", &PyLane::share)
      .def("hand_over", &PyLane::hand_over)
      .def("close", &PyLane::close)
      .def("pop", [](PyLane& self, Ticket ticket) { self.lane().pop(ticket); })
      .def("popped", [](PyLane& self) { return self.lane().popped(); })
      .def("needs_batch", &PyLane::needs_batch)
      .def("set_depth", &PyLane::set_depth);
}

}  // namespace forebay::python
