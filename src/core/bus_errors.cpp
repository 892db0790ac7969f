#include "core/bus_errors.hpp"

#include <pthread.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <tuple>
#include <utility>

namespace forebay::detail {
namespace {

// With any other model, a thread's first use would allocate, which a signal handler must not.
[[gnu::tls_model("initial-exec")]] constinit thread_local sigjmp_buf* bus_error_target = nullptr;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool is_passing_on = false;
struct sigaction first_action{};   // what we replaced at first
struct sigaction latest_action{};  // what we replaced last, which may pass the signal back to us

void on_bus_error(int number, siginfo_t* info, void* context) {
  if (bus_error_target != nullptr) siglongjmp(*bus_error_target, 1);
  const struct sigaction& next = std::exchange(is_passing_on, true) ? first_action : latest_action;
  if ((static_cast<unsigned>(next.sa_flags) & unsigned{SA_SIGINFO}) != 0) {
    next.sa_sigaction(number, info, context);
    is_passing_on = false;
  } else {
    sigaction(number, &next, nullptr);
    std::ignore = raise(number);
  }
}

}  // namespace

void catch_bus_errors() {
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  struct sigaction replaced{};
  sigaction(SIGBUS, &action, &replaced);
  if (replaced.sa_sigaction == on_bus_error) return;
  static constinit std::atomic<bool> was_installed{false};
  if (!was_installed.exchange(true)) first_action = replaced;
  latest_action = replaced;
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
