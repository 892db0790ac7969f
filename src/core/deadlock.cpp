#include "core/deadlock.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

#include "core/system.hpp"

namespace forebay::detail {
namespace {

struct FutexWait {
  std::uintptr_t address = 0;
  bool is_timed = false;
  bool is_private = false;
};

// Nothing if the thread is doing anything else, or the kernel will not say.
std::optional<FutexWait> futex_wait_of(const std::filesystem::path& task) {
  long call = 0;
  std::uintptr_t address = 0;
  std::uintptr_t flags = 0;
  std::uintptr_t value = 0;
  std::uintptr_t timeout = 0;
  std::ifstream file(task / "syscall");
  if (!(file >> call >> std::hex >> address >> flags >> value >> timeout)) return std::nullopt;
  const auto command = static_cast<unsigned>(flags) & static_cast<unsigned>(FUTEX_CMD_MASK);
  if (call != SYS_futex || (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET)) {
    return std::nullopt;
  }
  return FutexWait{address, timeout != 0, (flags & FUTEX_PRIVATE_FLAG) != 0};
}

// Joining a thread, for one, is a wait that is not marked private, though no other process ends it.
bool is_in_private_memory(std::uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access;
    if (begin <= address && address < end) return access.ends_with('p');
  }
  return false;
}

// Empty unless every thread is blocked. Otherwise it changes whenever one of them has run.
std::string blocked_threads(const DeadlockOptions& options) {
  std::string switches;
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    std::ifstream status(task->path() / "status");
    std::string line;
    std::getline(status, line);
    // These of ours wake on their own, and never wake the program's.
    if (line.ends_with("\tforebay-watch") || line.ends_with("\tforebay-pool")) continue;
    const auto wait = futex_wait_of(task->path());
    if (!wait) return {};
    const auto interpreter = reinterpret_cast<std::uintptr_t>(options.interpreter);
    if (wait->is_timed && wait->address - interpreter < options.interpreter_bytes) continue;
    if (wait->is_timed || !(wait->is_private || is_in_private_memory(wait->address))) return {};
    while (std::getline(status, line)) {
      if (line.starts_with("voluntary_ctxt_switches") || line.starts_with("Pid")) switches += line;
    }
  }
  return error ? std::string() : switches;
}

}  // namespace

void exit_on_deadlock(const DeadlockOptions& options) {
  start_thread("forebay-watch", [options] {
    // Looks are counted, not seconds, in case the whole process is stopped for a while.
    constexpr int kLooks = 10;
    std::string before;
    for (int unchanged = 0; unchanged < kLooks;) {
      std::this_thread::sleep_for(options.timeout / kLooks);
      std::string now = blocked_threads(options);
      unchanged = !now.empty() && now == before ? unchanged + 1 : 0;
      before = std::move(now);
    }
    _exit(options.exit_status);
  }).detach();
}

}  // namespace forebay::detail
