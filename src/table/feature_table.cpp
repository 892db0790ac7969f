#include <mutex>
#include <utility>
#include <vector>

#include "core/layout.hpp"
#include "forebay/table.hpp"
#include "table/deferred.hpp"
#include "table/table.hpp"

namespace forebay {

struct FeatureTable::State {
  static constexpr const char* kOperation = "FeatureTable";

  // One for each thread that is gathering. A lane whose gather failed is not used again.
  std::shared_ptr<detail::Lane> take_lane(Device device) {
    if (!fork_guard.inherited()) {
      if (const detail::Lock lock(mutex); !idle.empty()) {
        auto lane = std::move(idle.back());
        idle.pop_back();
        return lane;
      }
    }
    return detail::Lane::open(
        detail::Runtime::get(),
        {.operation = kOperation, .device = device, .depth = 1, .settle = true});
  }

  void give_back(std::shared_ptr<detail::Lane> lane) {
    if (fork_guard.inherited()) return;
    const detail::Lock lock(mutex);
    idle.push_back(std::move(lane));
  }

  detail::ForkGuard fork_guard;
  std::shared_ptr<detail::Table> table;
  std::mutex mutex;
  std::vector<std::shared_ptr<detail::Lane>> idle;
};

FeatureTable::FeatureTable(const ArrayView& array, const TableOptions& options)
    : state_(std::make_unique<State>()) {
  detail::dense_bytes(State::kOperation, array);
  state_->table = detail::Table::open(
      detail::Runtime::get(), std::make_shared<detail::MemoryRows>(State::kOperation, array),
      {State::kOperation}, options);
}

FeatureTable::FeatureTable(FeatureTable&&) noexcept = default;

FeatureTable& FeatureTable::operator=(FeatureTable&& other) noexcept {
  FeatureTable(std::move(other)).state_.swap(state_);
  return *this;
}

FeatureTable::~FeatureTable() {
  if (!state_) return;
  if (state_->fork_guard.inherited()) {
    std::ignore = state_.release();  // NOLINT(bugprone-unused-return-value): the parent's
    return;
  }
  const auto ending = state_->table->ending();
  state_->table->unlist();
  state_.reset();
  ending.wait();  // after a failure, the uploader may have it for a moment longer
}

Batch FeatureTable::gather(std::span<const std::int64_t> ids, Stream stream) const {
  const Device device = state_->table->device();
  auto lane = state_->take_lane(device);
  const detail::Input input{.view = {ids.data(), dtype_of<std::int64_t>(), {std::ssize(ids)}},
                            .deferral = {state_->table->id(), device.is_cuda()}};
  const detail::Ticket ticket = lane->claim();
  detail::stage_with_rows(*lane, ticket, {&input, 1});
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): this lane never ends
  Batch batch = detail::lend(State::kOperation, lane->front()->staged, stream);
  lane->pop(ticket);
  state_->give_back(std::move(lane));
  return batch;
}

Batch FeatureTable::gather(std::span<const std::int32_t> ids, Stream stream) const {
  return gather(std::vector<std::int64_t>(ids.begin(), ids.end()), stream);
}

std::string FeatureTable::fallback_reason() const {
  const detail::DeviceCache* device_cache = state_->table->device_cache();
  return device_cache != nullptr ? device_cache->fallback_reason() : "";
}

TableStats FeatureTable::stats() const { return state_->table->stats(); }

}  // namespace forebay
