#include "pipeline/loader/schedule.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/layout.hpp"

namespace forebay::detail {

Schedule::Schedule(const Options& options)
    : options_(options), first_steps_(steps_from(options.offset)), later_steps_(steps_from(0)) {}

std::uint64_t Schedule::share_from(std::uint64_t offset) const {
  const std::uint64_t left = options_.length - offset;
  const std::uint64_t others = options_.equal_shards ? 0 : std::min(left, options_.rank);
  return divide_up(left - others, options_.world_size);
}

std::uint64_t Schedule::steps_from(std::uint64_t offset) const {
  const std::uint64_t share = share_from(offset);
  return options_.drop_last ? share / options_.batch_size : divide_up(share, options_.batch_size);
}

Ticket Schedule::start_of(std::uint64_t epoch) const {
  return epoch == options_.epoch ? 0 : first_steps_ + (epoch - options_.epoch - 1) * later_steps_;
}

std::uint64_t Schedule::offset_at(std::uint64_t epoch, Ticket ticket) const {
  const std::uint64_t start = epoch == options_.epoch ? options_.offset : 0;
  const std::uint64_t taken = std::min((ticket - start_of(epoch)) * options_.batch_size,
                                       divide_up(options_.length - start, options_.world_size));
  return std::min(options_.length, start + taken * options_.world_size);
}

Schedule::Step Schedule::step(Ticket ticket) const {
  std::uint64_t epoch = options_.epoch;
  std::uint64_t offset = options_.offset;
  if (ticket >= first_steps_) {
    if (later_steps_ == 0) throw std::out_of_range("the schedule has no batches");
    epoch += 1 + (ticket - first_steps_) / later_steps_;
    offset = 0;
  }
  const std::uint64_t taken = (ticket - start_of(epoch)) * options_.batch_size;
  return {epoch, offset + options_.rank + taken * options_.world_size,
          std::min(options_.batch_size, share_from(offset) - taken)};
}

void Schedule::pick(const Step& step, std::vector<std::int64_t>& indices) const {
  indices.resize(step.count);
  std::uint64_t position = step.position;
  for (std::int64_t& index : indices) {
    if (position >= options_.length) position %= options_.length;
    index = static_cast<std::int64_t>(position);
    position += options_.world_size;
  }
  if (options_.shuffle) order_of(step.epoch)->apply(indices);
}

std::shared_ptr<const Shuffle> Schedule::order_of(std::uint64_t epoch) const {
  const Lock lock(mutex_);
  Order& order = orders_[epoch % 2];
  if (!order.shuffle || order.epoch != epoch) {
    order = {epoch, std::make_shared<Shuffle>(options_.seed, epoch, options_.length)};
  }
  return order.shuffle;
}

// The generators take 32 bits. A hash of the position would repeat within 100,000 batches, so it
// is multiplied by an odd number, which loses nothing.
std::array<std::uint32_t, 3> Schedule::seeds(const Step& step) const {
  std::array<std::uint32_t, 3> result{};
  for (std::size_t i = 0; i < result.size(); ++i) {
    const std::uint64_t key =
        keyed_hash(~options_.seed, step.epoch, (step.position >> 32U) * 3 + i);
    result[i] = static_cast<std::uint32_t>((key >> 32U) + step.position * (key | 1U));
  }
  return result;
}

std::uint64_t Schedule::key(const Step& step, std::uint64_t sample) const {
  constexpr std::uint64_t kApartFromTheShuffle = 0x5bd1e9955bd1e995U;
  return keyed_hash(options_.seed ^ kApartFromTheShuffle, step.epoch,
                    step.position + sample * options_.world_size);
}

}  // namespace forebay::detail
