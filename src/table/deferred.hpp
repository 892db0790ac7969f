#pragma once

#include <functional>
#include <memory>
#include <span>
#include <utility>

#include "pipeline/stage.hpp"

namespace forebay::detail {

[[nodiscard]] bool has_deferred_rows(const StagedBatch& staged);

// Commits the staged batch, with each deferred leaf replaced by the rows that its ids name. What
// the host must gather is gathered by this thread and its helpers, while the upload follows behind.
// If it throws, the ticket is still open. `poll` is as for Table::read.
void commit_with_rows(Lane& lane, Ticket ticket, std::shared_ptr<StagedBatch> staged,
                      const std::function<void()>& poll = {});

// As stage(), for inputs that may be deferred.
inline void stage_with_rows(Lane& lane, Ticket ticket, std::span<const Input> inputs) {
  stage(lane, ticket, inputs, [](Lane& to, Ticket claimed, std::shared_ptr<StagedBatch> staged) {
    commit_with_rows(to, claimed, std::move(staged));
  });
}

}  // namespace forebay::detail
