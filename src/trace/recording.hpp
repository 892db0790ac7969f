#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "trace/ledger.hpp"
#include "trace/span.hpp"

namespace forebay::detail::trace {

// All that one profile knows, in under 8 MiB. Totals and ledgers cover the whole run. Of the spans
// themselves it keeps the first and the latest.
struct Recording {
  static constexpr std::size_t kMaxSpans = std::size_t{1} << 17U;
  static constexpr std::size_t kFirstSpans = kMaxSpans / 8;
  static constexpr std::size_t kMaxTotals = 8192;
  static constexpr std::size_t kMaxLedgers = 64;

  struct Total {
    std::int64_t count = 0;
    Time time = 0;
    Time first = 0;  // what the first span took, which is seldom typical
    std::uint64_t bytes = 0;
    Usage usage;
  };

  Recording() { spans.reserve(kMaxSpans); }  // untouched, so it costs only what is used

  // Both leave out what came before `began`.
  void add(Span span, const Usage& usage = {});
  void add(const Call& call);

  Time began = 0;
  std::vector<Span> spans;  // in no order
  std::uint64_t overwritten = 0;
  std::uint64_t uncounted = 0;  // spans and calls that found no room among the totals or ledgers
  std::map<std::tuple<Subject, Track, Kind>, Total> totals;
  std::map<std::pair<Subject, Track>, Ledger> ledgers;
  std::map<Subject, Subject> readers;  // for a pipeline that is another's source, that other
};

// Any number may run at once. While one does, read it only through copy_of. None runs on in a
// forked child, which must not touch those that did.
void start(std::shared_ptr<Recording> recording);
void stop(const Recording& recording);
[[nodiscard]] Recording copy_of(const Recording& recording);

void record(const Call& call) noexcept;
void record_reader(Subject source, Subject reader) noexcept;

}  // namespace forebay::detail::trace
