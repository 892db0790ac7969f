#include "core/bus_errors.hpp"

#include <pthread.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <tuple>

namespace forebay::detail {
namespace {

// With any other model, a thread's first use would allocate, which a signal handler must not.
[[gnu::tls_model("initial-exec")]] constinit thread_local sigjmp_buf* bus_error_target = nullptr;
struct sigaction earlier_bus_action{};

void on_bus_error(int number, siginfo_t* info, void* context) {
  if (bus_error_target != nullptr) siglongjmp(*bus_error_target, 1);
  if ((earlier_bus_action.sa_flags & SA_SIGINFO) != 0) {
    earlier_bus_action.sa_sigaction(number, info, context);
  } else {
    sigaction(number, &earlier_bus_action, nullptr);
    std::ignore = raise(number);
  }
}

}  // namespace

void catch_bus_errors() {
  static constinit std::atomic<bool> installed{false};
  if (installed.exchange(true)) return;
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &earlier_bus_action);
}

bool try_reading(void (*read)(const void*), const void* context) {
  sigjmp_buf target;
  if (sigsetjmp(target, 0) != 0) {  // saving the signal mask would take a system call
    bus_error_target = nullptr;
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &blocked, nullptr);
    return false;
  }
  bus_error_target = &target;
  read(context);
  bus_error_target = nullptr;
  return true;
}

}  // namespace forebay::detail
