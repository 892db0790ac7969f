#pragma once

#include <sys/types.h>

#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>

#include "core/fork.hpp"
#include "pipeline/batch_writer.hpp"
#include "workers/connection.hpp"
#include "workers/report.hpp"

namespace forebay::detail {

// A worker process's connection to its WorkerPool. For one thread. In a child that the worker
// forks, it throws: a second answer to one task would be taken for the next task's.
class WorkerClient final : public BatchWriter, BlockSource {
 public:
  struct Task {
    Ticket ticket = 0;
    std::string text = {};
    std::optional<std::string> broadcast = {};  // if there has been a new one since the last task
  };

  WorkerClient(std::string operation, Descriptor socket);

  // Waits for a task that is still wanted, which put() must answer. Nothing once the pool has gone.
  [[nodiscard]] std::optional<Task> next_task(const Wait& wait = {});

  // If it throws, the task is still open. Throws Closed if the worker pool has gone.
  void put(std::span<Input> inputs, std::string spec);

  [[nodiscard]] BlockSource& blocks() override { return *this; }
  [[nodiscard]] ThreadPool& threads() override { return alone_; }
  void count_copy(std::size_t bytes) override { report_.copied_bytes += bytes; }
  void begin_collation() override { collating_since_ = Clock::now(); }

 private:
  [[nodiscard]] std::string_view operation() const override { return operation_; }
  [[nodiscard]] Lease acquire(std::size_t bytes, Bound bound) override;
  [[nodiscard]] Lease accept(const Message& grant);
  void send(const Message& message);
  void listen(bool block);

  ForkGuard fork_guard_;
  std::string operation_;
  Connection connection_;
  ThreadPool alone_{0};  // there is a worker for each core that is to be used
  std::unordered_map<BlockId, Lease> mapped_;

  std::deque<Message> tasks_;
  std::size_t unwanted_ = 0;  // of the first tasks
  std::optional<std::string> broadcast_;
  std::optional<Message> answer_;  // to a request for a block

  std::multimap<std::pair<Bound, std::size_t>, Lease> offers_;  // for the open task, by size
  Report report_;
  Clock::time_point since_ = Clock::now();
  Clock::time_point collating_since_;
};

// Ends this process as soon as that one has ended, whatever its other threads are doing. Unlike
// PR_SET_PDEATHSIG, it does not fire when only the forking thread ends.
void die_with(pid_t parent);

}  // namespace forebay::detail
