#pragma once

#include <pthread.h>
#include <sched.h>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <thread>

namespace forebay::detail {

// What this process may use of the machine.
struct Allowance {
  std::size_t cpus = 1;         // by affinity and cgroup quota, after other local ranks' shares
  std::size_t memory = 0;       // bytes, by physical memory and cgroup limit, for all local ranks
  std::size_t local_ranks = 1;  // training processes that the launcher put on this machine

  // `root` is where /proc and /sys are found.
  static Allowance detect(const std::filesystem::path& root = "/");
};

// Confines a thread to one CPU for one scope, if it may run there. The thread must outlive this.
class CpuTether {
 public:
  CpuTether(pthread_t thread, int cpu);
  CpuTether(const CpuTether&) = delete;
  ~CpuTether();

 private:
  pthread_t thread_;
  cpu_set_t allowed_{};
  bool tethered_ = false;
};

// Starts a named thread that leaves asynchronous signals to the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace forebay::detail
