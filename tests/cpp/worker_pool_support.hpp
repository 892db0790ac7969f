// A worker pool whose workers are threads, so that the sanitizers see both ends.
#pragma once

#include <algorithm>
#include <thread>

#include "core/layout.hpp"
#include "support.hpp"
#include "workers/worker_client.hpp"
#include "workers/worker_pool.hpp"

namespace forebay::detail {

// A batch's leaves: small and big ones for each place, and an empty one.
inline std::vector<Bytes> leaves_of(std::uint64_t number) {
  return {noise(number, 1000 + number % 7), noise(number + 1, kBigLeafBytes + number % 3 * 70'000),
          noise(number + 2, 300), noise(number + 3, kBigLeafBytes), Bytes()};
}

// The parameter says whether the first two leaves go to the GPU.
class WithWorkerPool : public WithRuntime, public testing::WithParamInterface<bool> {
 protected:
  void TearDown() override {
    remove_worker();
    WithRuntime::TearDown();
  }

  // Makes a worker pool and its lane. Nothing serves the clients yet.
  void hire(std::size_t count, std::size_t depth, bool in_order = true) {
    std::vector<Descriptor> sockets;
    for (std::size_t i = 0; i < count; ++i) {
      auto [ours, theirs] = socket_pair();
      sockets.push_back(std::move(ours));
      clients.push_back(std::make_unique<WorkerClient>("test", std::move(theirs)));
    }
    worker_pool = std::make_unique<WorkerPool>(*runtime, "test", std::move(sockets));
    attach(depth, in_order);
  }

  void attach(std::size_t depth, bool in_order = true) {
    lane = Lane::open(*runtime, {.operation = "test",
                                 .device = GetParam() ? Device::cuda(0) : Device::cpu(),
                                 .depth = depth,
                                 .max_on_device = 2});
    worker_pool->attach(lane, in_order);
  }

  void remove_worker() {
    worker_pool.reset();
    threads_.clear();
    clients.clear();
    lane.reset();
  }

  // Builds the second leaf in a draft, as a Stack would.
  static void answer(WorkerClient& client, std::uint64_t number) {
    const std::vector<Bytes> leaves = leaves_of(number);
    std::vector<Input> inputs;
    inputs.reserve(leaves.size());
    for (const Bytes& leaf : leaves) {
      inputs.push_back({view_of(leaf), GetParam() && inputs.size() < 2});
    }
    const Lease draft = client.draft(leaves[1].size());
    std::ranges::copy(leaves[1], draft->data());
    inputs[1].view.data = draft->data();
    client.put(inputs, std::to_string(number));
  }

  // Starts a thread that answers a client's tasks, and dies on reaching the task `fatal`. A batch's
  // number is the broadcast plus the task's text or, without one, its ticket.
  void serve(std::size_t worker, std::size_t fatal = SIZE_MAX) {
    threads_.emplace_back([client = std::move(clients.at(worker)), fatal]() mutable {
      std::uint64_t base = 0;
      message_of<Closed>([&] {
        for (std::size_t done = 0; const auto task = client->next_task(); ++done) {
          if (done == fatal) break;
          if (task->broadcast) base = std::stoull(*task->broadcast);
          answer(*client, base + (task->text.empty() ? task->ticket : std::stoull(task->text)));
        }
      });
      client.reset();
    });
  }

  void serve_all() {
    for (std::size_t i = 0; i < clients.size(); ++i) serve(i);
  }

  // For a test that plays the worker itself.
  WorkerClient::Task task_for(std::size_t worker) {
    auto task = clients.at(worker)->next_task();
    if (!task) throw std::logic_error("the pool has gone");
    return std::move(*task);
  }

  // Takes the next batch, checks its bytes, and gives its number: kLost if it has none.
  std::uint64_t next(std::vector<Batch>* kept = nullptr) {
    const std::string spec = front_of(*lane).staged->spec;
    Batch batch = take(*lane);
    if (spec.empty()) return kLost;
    const std::uint64_t number = std::stoull(spec);
    check(batch, number);
    if (kept != nullptr) kept->push_back(std::move(batch));
    return number;
  }

  void check(const Batch& batch, std::uint64_t number) {
    const std::vector<Bytes> leaves = leaves_of(number);
    ASSERT_EQ(batch.size(), leaves.size());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (GetParam() && i < 2) {
        step(nullptr, batch[i].data, leaves[i]);
      } else {
        EXPECT_TRUE(holds(batch[i], leaves[i])) << "leaf " << i << " of batch " << number;
        EXPECT_FALSE(GetParam() && i < 4 && gpu().is_pinned(batch[i].data, batch[i].bytes));
      }
    }
    check_steps();
  }

  static constexpr std::uint64_t kLost = UINT64_MAX;

  std::unique_ptr<WorkerPool> worker_pool;
  std::shared_ptr<Lane> lane;
  std::vector<std::unique_ptr<WorkerClient>> clients;

 private:
  std::vector<std::jthread> threads_;
};

inline std::string place_name(const testing::TestParamInfo<bool>& info) {
  return info.param ? "Gpu" : "Cpu";
}

}  // namespace forebay::detail
