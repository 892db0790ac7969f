#include "core/system.hpp"

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <utility>

namespace forebay::detail {

CpuTether::CpuTether(pthread_t thread, int cpu) : thread_(thread) {
  if (cpu < 0 || pthread_getaffinity_np(thread_, sizeof allowed_, &allowed_) != 0) return;
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  tethered_ = CPU_ISSET(cpu, &allowed_) && pthread_setaffinity_np(thread_, sizeof only, &only) == 0;
}

CpuTether::~CpuTether() {
  if (tethered_) pthread_setaffinity_np(thread_, sizeof allowed_, &allowed_);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace forebay::detail
