// Starting threads, and where they run.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <functional>
#include <thread>

namespace forebay::detail {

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
