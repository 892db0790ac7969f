#include "core/system.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "core/layout.hpp"

namespace forebay::detail {
namespace {

namespace fs = std::filesystem;

// The process's cgroup and its ancestors: a limit on any of them applies.
std::vector<fs::path> cgroup_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream listing(root / "proc/self/cgroup");
  for (std::string line; std::getline(listing, line);) {  // id:controllers:path
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / line.substr(first + 1, second - first - 1));
    for (const auto& part : fs::path(line.substr(second + 1)).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

// The file's index-th number, or zero for "max", -1 and a missing file.
std::size_t read_limit(const fs::path& file, int index = 0) {
  std::ifstream text(file);
  long long value = 0;
  for (int i = 0; i <= index; ++i) text >> value;
  return text && value > 0 ? static_cast<std::size_t>(value) : 0;
}

std::size_t count_local_ranks() {
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "SLURM_NTASKS_PER_NODE"}) {
    const char* text = std::getenv(name);
    const long count = text == nullptr ? 0 : std::strtol(text, nullptr, 10);
    if (count > 0) return static_cast<std::size_t>(count);
  }
  return 1;
}

}  // namespace

Allowance Allowance::detect(const fs::path& root) {
  Allowance allowed;
  allowed.local_ranks = count_local_ranks();
  allowed.memory = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  auto shared_cpus = static_cast<std::size_t>(sysconf(_SC_NPROCESSORS_ONLN));
  const auto lower_cpus = [&](std::size_t quota, std::size_t period) {
    if (quota > 0 && period > 0) shared_cpus = std::min(shared_cpus, divide_up(quota, period));
  };
  for (const auto& folder : cgroup_folders(root)) {
    lower_cpus(read_limit(folder / "cpu.max"), read_limit(folder / "cpu.max", 1));
    lower_cpus(read_limit(folder / "cpu.cfs_quota_us"), read_limit(folder / "cpu.cfs_period_us"));
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (const auto limit = read_limit(folder / file)) {
        allowed.memory = std::min(allowed.memory, limit);
      }
    }
  }
  // A launcher that binds each rank to its own cores has already divided them.
  allowed.cpus = std::max<std::size_t>(1, shared_cpus / allowed.local_ranks);
  cpu_set_t affinity;
  if (sched_getaffinity(0, sizeof affinity, &affinity) == 0) {
    allowed.cpus = std::min<std::size_t>(allowed.cpus, CPU_COUNT(&affinity));
  }
  return allowed;
}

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
