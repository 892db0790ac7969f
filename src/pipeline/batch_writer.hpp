#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "pipeline/stage.hpp"

namespace forebay::detail {

// What one producer writes its batches through, one at a time, whichever process it is in.
class BatchWriter {
 public:
  virtual ~BatchWriter() = default;

  [[nodiscard]] virtual BlockSource& blocks() = 0;
  [[nodiscard]] virtual ThreadPool& threads() = 0;
  virtual void count_copy(std::size_t bytes) = 0;
  virtual void begin_collation() {}  // the samples are made; the time until the put is a span apart

  // A block to build a big leaf of this batch in, before it is known where that leaf will go.
  [[nodiscard]] Lease draft(std::size_t bytes);
  void expect_device() { first_guess_ = Bound::kDevice; }  // so that even the first may be pinned

 protected:
  // Lets the inputs that lie in drafts keep them, and ends the batch's drafts.
  void adopt_drafts(std::span<Input> inputs);
  void drop_drafts() { drafts_.clear(); }

 private:
  Bound first_guess_ = Bound::kHost;
  std::vector<Lease> drafts_;
  std::vector<Bound> bounds_;  // where each draft went the last time, as the guess for the next
};

// For a producer in the lane's own process.
class LaneWriter final : public BatchWriter {
 public:
  // With `waited_for`, it runs on the consumer's thread, so its time counts as the consumer's wait.
  LaneWriter(std::shared_ptr<Lane> lane, bool waited_for);
  LaneWriter(const LaneWriter&) = delete;
  ~LaneWriter() override;

  [[nodiscard]] BlockSource& blocks() override { return blocks_; }
  [[nodiscard]] ThreadPool& threads() override { return lane_->runtime().threads(); }
  void count_copy(std::size_t bytes) override { lane_->counters().copied_bytes += bytes; }
  void begin_collation() override;

  // Waits for room, and gives the same ticket until one of the next three has ended it.
  Ticket claim(const Wait& wait);
  void put(std::span<Input> inputs, const Commit& commit_deferred = {});
  void fail(std::exception_ptr error);
  void finish();

  [[nodiscard]] std::optional<Ticket> ticket() const;
  void stop_clocks();  // until the next claim

 private:
  // The ticket that the producer holds, and the clocks that run meanwhile.
  struct OpenTicket {
    explicit OpenTicket(Ticket claimed) : ticket(claimed) {}
    Ticket ticket;
    std::optional<Stopwatch::Interval> making;
    std::optional<Stopwatch::Interval> waiting;
  };

  [[nodiscard]] OpenTicket& open_ticket() const;
  void end_ticket();

  const std::shared_ptr<Lane> lane_;
  const bool waited_for_;
  LaneBlocks blocks_;
  std::unique_ptr<OpenTicket> open_;
};

}  // namespace forebay::detail
