#include "table/committer.hpp"

#include <exception>
#include <utility>

#include "core/system.hpp"
#include "table/deferred.hpp"

namespace forebay::detail {

void Committer::commit(std::shared_ptr<Lane> lane, Ticket ticket,
                       std::shared_ptr<StagedBatch> staged) {
  Job job{std::move(lane), ticket, std::move(staged)};
  if (!has_deferred_rows(*job.staged) || !enqueue(job)) end(std::move(job));
}

void Committer::finish() {
  {
    const Lock lock(mutex_);
    finishing_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Committer::end(Job job) {
  try {
    commit_with_rows(*job.lane, job.ticket, std::move(job.staged));
  } catch (...) {
    job.lane->fail(job.ticket, std::current_exception());
  }
}

bool Committer::enqueue(Job& job) {
  const Lock lock(mutex_);
  if (finishing_) return false;
  try {
    if (!thread_.joinable()) thread_ = start_thread("forebay-rows", [this] { run(); });
    jobs_.push_back(std::move(job));
  } catch (const std::exception&) {  // at the limit of threads or of memory
    return false;
  }
  changed_.notify_one();
  return true;
}

void Committer::run() {
  for (Lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return finishing_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    const Unlocked unlocked(lock);
    end(std::move(job));
  }
}

}  // namespace forebay::detail
