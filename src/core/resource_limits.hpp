#pragma once

#include <cstddef>
#include <filesystem>

namespace forebay::detail {

// How many CPUs the machine has, and on how many this thread and the parent process may run.
struct CpuCounts {
  std::size_t online = 1;
  std::size_t own = online;
  std::size_t parents = online;

  static CpuCounts detect();
};

// What this process may use of the machine.
struct ResourceLimits {
  std::size_t cpus = 1;         // by affinity and cgroup limits, after other local ranks' shares
  std::size_t memory = 0;       // bytes, by physical memory and cgroup limit, for all local ranks
  std::size_t local_ranks = 1;  // training processes that the launcher put on this machine

  // `root` is where /proc and /sys are found.
  static ResourceLimits detect(const std::filesystem::path& root = "/",
                               const CpuCounts& counts = CpuCounts::detect());
};

}  // namespace forebay::detail
