#include "pipeline/parcel.hpp"

#include <optional>
#include <utility>

#include "ops/copy.hpp"

namespace forebay::detail {

void* Parcel::data(const Leaf& leaf) const {
  if (leaf.bytes == 0) return nullptr;
  if (leaf.on_device) return reinterpret_cast<void*>(slot->address() + leaf.offset);
  return leaf.block->data() + leaf.offset;
}

void hand_over(std::string_view operation, const Parcel& parcel, std::span<void* const> to,
               Stream stream, ThreadPool& threads) {
  CopyJob on_host;
  std::optional<Gpu::Scope> scope;
  std::optional<SlotUse> use;
  for (std::size_t i = 0; i < parcel.leaves.size(); ++i) {
    const Leaf& leaf = parcel.leaves[i];
    if (leaf.bytes == 0 || to[i] == nullptr) continue;
    if (!leaf.on_device) {
      on_host.add(static_cast<std::byte*>(to[i]), leaf.block->data() + leaf.offset, leaf.bytes);
      continue;
    }
    Gpu& gpu = parcel.slot->gpu();
    if (!use) {
      scope.emplace(gpu);
      use.emplace(operation, parcel.slot, stream);
    }
    gpu.copy_on_device(reinterpret_cast<DeviceAddress>(to[i]), parcel.slot->address() + leaf.offset,
                       leaf.bytes, stream);
  }
  if (use) use->finish();
  on_host.run(threads);
}

Batch lend(std::string_view operation, std::shared_ptr<const Parcel> parcel, Stream stream) {
  struct Loan {
    std::shared_ptr<const Parcel> parcel;
    std::optional<SlotUse> use;
  };
  std::vector<Array> arrays;
  arrays.reserve(parcel->leaves.size());
  for (const Leaf& leaf : parcel->leaves) {
    arrays.push_back({parcel->data(leaf), leaf.dtype, leaf.shape, leaf.bytes});
  }
  auto loan = std::make_shared<Loan>();
  if (parcel->slot) loan->use.emplace(operation, parcel->slot, stream);
  loan->parcel = std::move(parcel);
  return {std::move(arrays), std::move(loan)};
}

}  // namespace forebay::detail
