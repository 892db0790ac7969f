#include "core/resource_limits.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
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
    const std::string controllers = line.substr(first + 1, second - first - 1);
    fs::path mount = root / "sys/fs/cgroup" / controllers;
    // Some systems list "cpuacct,cpu" but mount "cpu,cpuacct". Each name alone is a link to it.
    if (std::error_code ignored; !fs::exists(mount, ignored)) {
      mount.replace_filename(controllers.substr(0, controllers.find(',')));
    }
    folders.push_back(mount);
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

std::size_t cpus_in_quota(std::size_t quota, std::size_t period) {
  return period == 0 ? 0 : divide_up(quota, period);
}

// Counts a list such as "0-15,64-79,90". Zero for an empty or missing file.
std::size_t cpus_in_list(const fs::path& file) {
  std::ifstream text(file);
  std::size_t count = 0;
  for (std::size_t first = 0; text >> first; text.ignore()) {
    std::size_t last = first;
    if (text.peek() == '-') text.ignore() >> last;
    count += std::max(first, last) - first + 1;
  }
  return count;
}

std::size_t cpus_in_affinity(pid_t process, std::size_t otherwise) {
  std::array<cpu_set_t, 8> mask{};  // the kernel refuses a mask that is too short for the machine
  if (sched_getaffinity(process, sizeof mask, mask.data()) != 0) return otherwise;
  return CPU_COUNT_S(sizeof mask, mask.data());
}

// The innermost launcher counts. Slurm lists every node's tasks, as in "8(x2),4".
std::size_t count_local_ranks() {
  for (const char* name :
       {"LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
        "MV2_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"}) {
    const char* text = std::getenv(name);
    const long count = text == nullptr ? 0 : std::strtol(text, nullptr, 10);
    if (count > 0) return static_cast<std::size_t>(count);
  }
  return 1;
}

void lower_to(std::size_t& value, std::size_t limit) {
  if (limit > 0) value = std::min(value, limit);
}

}  // namespace

CpuCounts CpuCounts::detect() {
  const auto online = static_cast<std::size_t>(std::max(1L, sysconf(_SC_NPROCESSORS_ONLN)));
  return {online, cpus_in_affinity(0, online), cpus_in_affinity(getppid(), online)};
}

ResourceLimits ResourceLimits::detect(const fs::path& root, const CpuCounts& counts) {
  ResourceLimits allowed;
  allowed.local_ranks = count_local_ranks();
  allowed.memory = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  // torchrun is its ranks' parent, and they share the CPUs that it may run on.
  std::size_t shared =
      std::getenv("TORCHELASTIC_RUN_ID") != nullptr ? counts.parents : counts.online;
  for (const auto& folder : cgroup_folders(root)) {
    lower_to(shared,
             cpus_in_quota(read_limit(folder / "cpu.max"), read_limit(folder / "cpu.max", 1)));
    lower_to(shared, cpus_in_quota(read_limit(folder / "cpu.cfs_quota_us"),
                                   read_limit(folder / "cpu.cfs_period_us")));
    lower_to(shared, cpus_in_list(folder / "cpuset.cpus.effective"));
    lower_to(shared, cpus_in_list(folder / "cpuset.effective_cpus"));
    lower_to(allowed.memory, read_limit(folder / "memory.max"));
    lower_to(allowed.memory, read_limit(folder / "memory.limit_in_bytes"));
  }
  // A launcher that binds each rank to its own cores has already divided them.
  allowed.cpus = std::max<std::size_t>(1, std::min(shared / allowed.local_ranks, counts.own));
  return allowed;
}

}  // namespace forebay::detail
