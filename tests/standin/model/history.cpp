#include "standin/model/history.hpp"

#include <iterator>

namespace standin {

std::optional<Access> History::record(std::size_t begin, std::size_t end, const Access& access,
                                      const Clock& clock) {
  const auto first = split_at(begin);
  const auto last = split_at(end);

  std::optional<Access> race;
  for (auto run = first; run != last; ++run) {
    std::vector<Access>& accesses = run->second.accesses;
    for (const Access& earlier : accesses) {
      if ((access.writes || earlier.writes) && !clock.covers(earlier.step)) race = earlier;
    }
    // A read stands in for the reads before it: whatever is ordered after it is after them too.
    std::erase_if(accesses, [&](const Access& earlier) {
      return !earlier.writes && clock.covers(earlier.step);
    });
    accesses.push_back(access);
  }
  if (access.writes) {
    runs_.erase(std::next(first), last);
    first->second = Run{.written = true, .accesses = {access}};
  }
  compact(first, last);
  // Sweeping the rest only when it has doubled keeps the cost of an access constant.
  if (runs_.size() > compact_above_) {
    compact(runs_.begin(), runs_.end());
    compact_above_ = 2 * runs_.size() + 16;
  }
  return race;
}

std::optional<std::size_t> History::first_unwritten(std::size_t begin, std::size_t end) const {
  for (auto run = run_at(begin); run != runs_.end() && run->first < end; ++run) {
    if (!run->second.written) return std::max(begin, run->first);
  }
  return std::nullopt;
}

bool History::awaits_write(std::size_t begin, std::size_t end) const {
  for (auto run = run_at(begin); run != runs_.end() && run->first < end; ++run) {
    for (const Access& access : run->second.accesses) {
      if (access.writes && !access.step.executed()) return true;
    }
  }
  return false;
}

std::optional<Access> History::unobserved() const {
  for (const auto& [offset, run] : runs_) {
    for (const Access& access : run.accesses) {
      if (!access.step.observed()) return access;
    }
  }
  return std::nullopt;
}

History::Runs::const_iterator History::run_at(std::size_t offset) const {
  return std::prev(runs_.upper_bound(offset));
}

History::Runs::iterator History::split_at(std::size_t offset) {
  return runs_.try_emplace(offset, run_at(offset)->second).first;
}

// Forgets observed accesses, and merges neighbours that are then alike.
void History::compact(Runs::iterator first, Runs::iterator last) {
  const Run* previous = nullptr;
  while (first != last) {
    Run& run = first->second;
    std::erase_if(run.accesses, [](const Access& access) { return access.step.observed(); });
    if (previous != nullptr && *previous == run) {
      first = runs_.erase(first);
    } else {
      previous = &run;
      ++first;
    }
  }
}

}  // namespace standin
