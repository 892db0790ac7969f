#include "table/hot_rows.hpp"

namespace forebay::detail {

HotRows::HotRows(std::size_t most, std::optional<RowIds> hot) : size_(hot ? 0 : most) {
  if (!hot) return;
  for (auto id = hot->begin(); id != hot->end() && size_ < most; ++id) {
    const auto index = static_cast<std::size_t>(*id);
    if (groups_.size() < index / kGroupIds + 2) groups_.resize(index / kGroupIds + 2);
    const std::uint64_t bit = std::uint64_t{1} << index % kGroupIds;
    std::uint64_t& members = groups_[index / kGroupIds].members;
    if ((members & bit) == 0) ++size_;
    members |= bit;
  }
  for (std::size_t i = 1; i < groups_.size(); ++i) {
    groups_[i].before = groups_[i - 1].before + std::popcount(groups_[i - 1].members);
  }
}

std::vector<std::int64_t> HotRows::ids_from(std::int64_t first, std::size_t count) const {
  const auto end = static_cast<std::int64_t>(groups_.empty() ? size_ : groups_.size() * kGroupIds);
  std::vector<std::int64_t> ids;
  for (std::int64_t id = first; id < end && ids.size() < count; ++id) {
    if (place_of(id) != kCold) ids.push_back(id);
  }
  return ids;
}

}  // namespace forebay::detail
