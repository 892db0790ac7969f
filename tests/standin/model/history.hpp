// Who last touched each byte of one allocation.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "standin/model/clock.hpp"

namespace standin {

struct Access {
  Mark step;
  std::string_view call;  // Has static storage.
  bool writes = false;

  bool operator==(const Access&) const = default;
};

// Keeps, for each run of bytes, the last write and the reads since. Accesses that the host has
// observed can race with nothing and are forgotten, so the size does not grow with time.
class History {
 public:
  // Adds an access to [begin, end) that happens after `clock`. Returns an earlier one that it
  // conflicts with and is not ordered after, if there is any.
  std::optional<Access> record(std::size_t begin, std::size_t end, const Access& access,
                               const Clock& clock);

  // The offset of the first byte in [begin, end) that no write has been recorded for.
  [[nodiscard]] std::optional<std::size_t> first_unwritten(std::size_t begin,
                                                           std::size_t end) const;

  // Whether a write to [begin, end) has yet to execute.
  [[nodiscard]] bool awaits_write(std::size_t begin, std::size_t end) const;

  // Any access that the host has not seen complete.
  [[nodiscard]] std::optional<Access> unobserved() const;

 private:
  struct Run {
    bool written = false;
    std::vector<Access> accesses;

    bool operator==(const Run&) const = default;
  };
  using Runs = std::map<std::size_t, Run>;  // A run lasts from its key to the next key.

  [[nodiscard]] Runs::const_iterator run_at(std::size_t offset) const;
  Runs::iterator split_at(std::size_t offset);
  void compact(Runs::iterator first, Runs::iterator last);

  Runs runs_{{0, Run{}}};
  std::size_t compact_above_ = 0;
};

}  // namespace standin
