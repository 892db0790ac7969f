#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ops/rows.hpp"

namespace forebay::detail {

// Which rows are in a cache, and where: they lie in the order of their ids. It takes two bits for
// each id up to the highest, so stays in the processor's cache where a hash table would not.
class HotRows {
 public:
  static constexpr std::int64_t kCold = -1;

  HotRows() = default;
  // The first `most` different ids of `hot`, none of them negative. Without it, the first rows.
  HotRows(std::size_t most, std::optional<RowIds> hot);

  [[nodiscard]] std::size_t size() const { return size_; }

  [[nodiscard]] std::int64_t place_of(std::int64_t id) const {
    const auto index = static_cast<std::size_t>(id);
    if (groups_.empty()) return index < size_ ? id : kCold;
    const Group& group = groups_[std::min(index / kGroupIds, groups_.size() - 1)];
    const std::uint64_t bit = std::uint64_t{1} << index % kGroupIds;
    const std::int64_t place = group.before + std::popcount(group.members & (bit - 1));
    return (group.members & bit) != 0 ? place : kCold;
  }

  // Up to `count` of the ids, in order, from `first` up.
  [[nodiscard]] std::vector<std::int64_t> ids_from(std::int64_t first, std::size_t count) const;

 private:
  static constexpr std::size_t kGroupIds = 64;

  struct Group {
    std::uint64_t members = 0;
    std::int64_t before = 0;
  };

  std::size_t size_ = 0;
  std::vector<Group> groups_;  // none for the first rows; else the last is empty
};

}  // namespace forebay::detail
