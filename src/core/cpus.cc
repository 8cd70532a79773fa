#include "core/cpus.h"

#include <dlfcn.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

#include "latentops/numbers.h"

namespace latentops {
namespace {

// Under OMP_PROC_BIND, OpenMP binds the main thread to one "place" as it loads, and only it still
// knows the others. Without binding it has no places.
std::vector<int> cpus_of_openmp_places() {
  const auto count_places = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_places"));
  const auto count_cpus =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_get_place_num_procs"));
  const auto list_cpus =
      reinterpret_cast<void (*)(int, int*)>(dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids"));
  std::vector<int> cpus;
  if (count_places == nullptr || count_cpus == nullptr || list_cpus == nullptr) return cpus;
  for (int place = 0; place < count_places(); ++place) {
    const size_t first = cpus.size();
    cpus.resize(first + count_cpus(place));
    list_cpus(place, cpus.data() + first);
  }
  return cpus;
}

bool names_cpu(const std::string& list) { return ("," + list + ",").find(",cpu,") != list.npos; }

// This process's cgroup, from lines such as "0::/path" (version 2) or "4:cpu,cpuacct:/path".
std::string own_cgroup(const std::string& root, bool is_v2) {
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (is_v2 ? controllers.empty() : names_cpu(controllers)) return path;
  }
  return "";
}

// No limit is written as "max" in version 2, and as -1 in version 1.
int64_t quota_in(const std::string& folder, bool is_v2) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_v2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : kMaxThreads;
}

}  // namespace

int64_t cgroup_quota(const std::string& root) {
  int64_t least = kMaxThreads;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // A line is "id parent device top mount-point options... - type source controllers", where `top`
  // is the cgroup that the mount point shows. In a container that is the container's own.
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string skipped, top, mount_point, type, controllers;
    fields >> skipped >> skipped >> skipped >> top >> mount_point;
    while (fields >> skipped && skipped != "-") continue;
    fields >> type >> skipped >> controllers;
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && (type != "cgroup" || !names_cpu(controllers))) continue;
    std::string path = own_cgroup(root, is_v2);
    if (top != "/") path = path.starts_with(top) ? path.substr(top.size()) : "";
    const std::string mounted = root + mount_point;
    least = std::min(least, quota_in(mounted, is_v2));
    for (; path.starts_with('/'); path.resize(path.rfind('/')))
      least = std::min(least, quota_in(mounted + path, is_v2));
  }
  return least;
}

UsableCpus::UsableCpus() {
  sched_getaffinity(0, sizeof allowed_, allowed_.data());
  for (const int cpu : cpus_of_openmp_places()) CPU_SET_S(cpu, sizeof allowed_, allowed_.data());
  count_ = static_cast<int>(
      std::clamp<int64_t>(CPU_COUNT_S(sizeof allowed_, allowed_.data()), 1, cgroup_quota()));
}

void UsableCpus::allow_this_thread() const {
  sched_setaffinity(0, sizeof allowed_, allowed_.data());
}

}  // namespace latentops
