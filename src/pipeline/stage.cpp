#include "pipeline/stage.hpp"

#include <utility>

#include "core/layout.hpp"
#include "ops/copy.hpp"

namespace forebay::detail {
namespace {

// The block that the small leaves bound for one place share.
struct Pack {
  std::size_t bytes = 0;
  Lease block;
};

}  // namespace

void stage(Lane& lane, Ticket ticket, std::span<const Input> inputs) {
  const Stopwatch::Interval copying(lane.counters().copy);
  const auto acquire = [&](std::size_t bytes, Bound bound) {
    return lane.runtime().blocks().acquire(lane.operation(), bytes, bound);
  };

  // Lay the batch out. In the slot, the small leaves come first.
  auto parcel = std::make_shared<Parcel>();
  Pack for_host;
  Pack for_device;
  std::size_t block_bytes = 0;
  parcel->leaves.reserve(inputs.size());
  for (const Input& input : inputs) {
    Leaf leaf{input.view.dtype, input.view.shape, dense_bytes(lane.operation(), input.view),
              input.to_device};
    if (leaf.bytes >= kBigLeafBytes) {
      block_bytes += buffer_size_for(leaf.bytes);
    } else {
      Pack& pack = leaf.on_device ? for_device : for_host;
      leaf.offset = round_up(pack.bytes, kLeafAlignment);
      if (leaf.bytes > 0) pack.bytes = leaf.offset + leaf.bytes;
    }
    parcel->leaves.push_back(std::move(leaf));
  }
  for (const Pack* pack : {&for_host, &for_device}) {
    if (pack->bytes > 0) block_bytes += buffer_size_for(pack->bytes);
  }
  lane.runtime().blocks().check_size(lane.operation(), block_bytes);
  lane.expect(block_bytes);
  if (for_host.bytes > 0) for_host.block = acquire(for_host.bytes, Bound::kHost);
  if (for_device.bytes > 0) {
    for_device.block = acquire(for_device.bytes, Bound::kDevice);
    parcel->transfers.push_back({for_device.block->data(), for_device.bytes, 0, for_device.block});
  }
  parcel->slot_bytes = for_device.bytes;

  // Big leaves for the device are copied last, so that their upload can follow close behind.
  CopyJob first;
  CopyJob last;
  std::vector<Transfer> trailing;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = inputs[i];
    Leaf& leaf = parcel->leaves[i];
    if (leaf.bytes == 0) continue;
    const bool big = leaf.bytes >= kBigLeafBytes;
    if (!big || !leaf.on_device) {
      Lease block =
          big ? acquire(leaf.bytes, Bound::kHost) : (leaf.on_device ? for_device : for_host).block;
      first.add(block->data() + leaf.offset, input.view);
      if (!leaf.on_device) leaf.block = std::move(block);
      continue;
    }
    leaf.offset = round_up(parcel->slot_bytes, kLeafAlignment);
    parcel->slot_bytes = leaf.offset + leaf.bytes;
    if (input.borrowed && is_dense(input.view) &&
        lane.uploader().gpu().is_pinned(input.view.data, leaf.bytes)) {
      parcel->transfers.push_back({static_cast<const std::byte*>(input.view.data), leaf.bytes,
                                   leaf.offset, nullptr, input.borrowed});
    } else {
      const Lease block = acquire(leaf.bytes, Bound::kDevice);
      last.add(block->data(), input.view);
      trailing.push_back({block->data(), leaf.bytes, leaf.offset, block});
    }
  }

  first.run(lane.runtime().threads());
  if (trailing.empty()) return lane.commit(ticket, std::move(parcel));

  std::size_t leading = 0;
  for (const Transfer& transfer : parcel->transfers) leading += transfer.bytes;
  parcel->transfers.insert(parcel->transfers.end(), trailing.begin(), trailing.end());
  Uploader& uploader = lane.uploader();
  bool committed = false;
  last.run(lane.runtime().threads(), [&](std::size_t bytes) {
    parcel->filled = leading + bytes;
    if (std::exchange(committed, true)) return uploader.wake();
    lane.commit(ticket, parcel);
  });
}

}  // namespace forebay::detail
