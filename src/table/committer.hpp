#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "pipeline/lane.hpp"

namespace forebay::detail {

// Commits batches for a thread that others wait for. Those with deferred rows go to a thread of its
// own, which starts with the first. Callable from any thread; in a forked child, it must be leaked.
class Committer {
 public:
  Committer() = default;
  Committer(const Committer&) = delete;
  ~Committer() { finish(); }

  // Ends the ticket, now or later: with the staged batch, or with what went wrong.
  void commit(std::shared_ptr<Lane> lane, Ticket ticket, std::shared_ptr<StagedBatch> staged);

  // Returns once all are ended, which is soon if their lanes are closed. Later ones are committed
  // by the caller. For one thread at a time.
  void finish();

 private:
  struct Job {
    std::shared_ptr<Lane> lane;
    Ticket ticket = 0;
    std::shared_ptr<StagedBatch> staged;
  };

  static void end(Job job);
  [[nodiscard]] bool enqueue(Job& job);  // takes it, unless false
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;  // no more than the lanes have tickets
  bool finishing_ = false;
  std::thread thread_;
};

}  // namespace forebay::detail
