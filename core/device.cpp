#include <algorithm>
#include <atomic>
#include <charconv>
#include <fstream>
#include <map>
#include <mutex>
#include <ostream>
#include <thread>

#include <omp.h>
#include <sys/resource.h>
#include <unistd.h>

#include <widegrad/config.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/device.h>
#include <widegrad/core/log.h>
#include <widegrad/core/runtime.h>

namespace wg {
namespace {

constexpr int kOldestComputeCapability = 80;  // the first with bf16

std::atomic<int> chosen_threads = 0;
std::atomic<bool> deterministic_mode = false;

struct GpuProbe {
  int count = 0;
  std::string reason;
};

const GpuProbe& gpu_probe() {
  static const GpuProbe probe = [] {
    GpuProbe result;
    try {
      result.count = detail::gpu_runtime().count_devices(result.reason);
    } catch (const Error& error) {
      result.reason = error.what();
    }
    return result;
  }();
  return probe;
}

void require_gpu_exists(Device device) {
  WG_REQUIRE(cuda_device_count() > 0, "cannot use a GPU: {}", cuda_unavailable_reason());
  WG_REQUIRE(device.index() < cuda_device_count(), "cannot use {}: this process sees {} GPU(s)", device,
             cuda_device_count());
}

/// Why the kernels cannot run on an existing GPU, or empty.
std::string gpu_too_old(Device device) {
  const DeviceInfo& info = device_info(device);
  if (info.compute_capability >= kOldestComputeCapability) return {};
  return fmt::format("{} is sm_{}, and bf16 needs sm_{} (Ampere) or newer; use a newer card or the CPU",
                     info.name, info.compute_capability, kOldestComputeCapability);
}

DeviceInfo describe_cpu() {
  DeviceInfo info{"CPU", sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE), omp_get_num_procs()};
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos) {
      info.name = line.substr(line.find(": ") + 2);
      break;
    }
  }
  // A container's limit is the memory that is really there.
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit)
      info.memory_bytes = std::min(info.memory_bytes, limit);
  }
  return info;
}

/// A kernel is too late to find that a thread cannot start, so that many are tried first.
void require_threads_start(int threads) {
  std::mutex gate;
  std::vector<std::jthread> started;
  const std::lock_guard closed(gate);
  try {
    while (std::ssize(started) + 1 < threads) started.emplace_back([&] { const std::lock_guard pass(gate); });
  } catch (const std::system_error& error) {
    refuse(
        "only {} of {} threads could start ({}); ask for fewer threads, or raise `ulimit -v` and `ulimit -u`",
        started.size() + 1, threads, error.what());
  }
}

}  // namespace

#if !WG_WITH_CUDA
detail::GpuRuntime& detail::gpu_runtime() {
  refuse("this build has no CUDA backend; install the CUDA toolkit, cuDNN 9 and NCCL, and build again");
}
#endif

detail::GpuRuntime& detail::gpu_runtime(Device device) {
  thread_local Device active;
  if (active != device) {
    require_gpu_exists(device);
    const std::string problem = gpu_too_old(device);
    WG_REQUIRE(problem.empty(), "cannot use {}: {}", device, problem);
    static const Device first = device;
    WG_REQUIRE(device == first, "cannot use {}: this process uses {}; run one process per GPU", device,
               first);
    gpu_runtime().set_device(device.index());
    active = device;
  }
  return gpu_runtime();
}

const DeviceInfo& device_info(Device device) {
  static std::mutex mutex;
  static auto& known = *new std::map<int, DeviceInfo>;
  const std::lock_guard lock(mutex);
  if (!known.contains(device.index())) {
    if (device.is_cuda()) require_gpu_exists(device);
    known[device.index()] = device.is_cpu() ? describe_cpu() : detail::gpu_runtime().describe(device.index());
  }
  return known[device.index()];
}

int64_t usable_memory(Device device, int sharers) {
  int64_t bytes = device_info(device).memory_bytes;
  if (device.is_cuda()) return bytes;
  bytes /= sharers;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0)
      bytes = static_cast<int64_t>(std::min<rlim_t>(bytes, limit.rlim_cur));
  }
  return bytes;
}

int64_t free_memory(Device device, int sharers) {
  int64_t unused = device_info(device).memory_bytes;
  if (device.is_cuda()) {
    unused = detail::gpu_runtime(device).free_bytes();
  } else {
    std::ifstream figures("/proc/meminfo");
    for (std::string word; figures >> word;) {
      if (int64_t kib = 0; word == "MemAvailable:" && figures >> kib) unused = kib * 1024;
    }
  }
  return std::min(unused / sharers + memory_stats(device).reserved_bytes, usable_memory(device, sharers));
}

int cuda_device_count() { return gpu_probe().count; }
std::string cuda_unavailable_reason() { return gpu_probe().reason; }

Device select_device(std::string_view name, int local_rank) {
  if (name == "cpu" || (name == "auto" && cuda_device_count() == 0)) return Device::cpu();
  int index = -1;
  if (name == "auto" || name == "cuda") {
    index = cuda_device_count() == 1 ? 0 : local_rank;
  } else if (name.starts_with("cuda:")) {
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + 5, end, index).ptr != end) index = -1;
  }
  WG_REQUIRE(index >= 0, "unknown device '{}'; use auto, cpu, cuda or cuda:N", name);
  const Device device = Device::cuda(index);
  require_gpu_exists(device);
  const std::string problem = gpu_too_old(device);
  if (problem.empty()) return device;
  WG_REQUIRE(name == "auto", "cannot use {}: {}", device, problem);
  logging::warning("using the CPU: {}", problem);
  return Device::cpu();
}

int num_threads() { return chosen_threads > 0 ? chosen_threads.load() : omp_get_max_threads(); }

void set_num_threads(int threads) {
  constexpr int kMaxThreads = 1024;
  WG_REQUIRE(threads >= 1 && threads <= kMaxThreads, "the number of threads must be 1 to {}, got {}",
             kMaxThreads, threads);
  if (threads > chosen_threads) require_threads_start(threads);
  chosen_threads = threads;
  omp_set_num_threads(threads);
}

void set_deterministic(bool on) { deterministic_mode = on; }
bool deterministic() { return deterministic_mode; }

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.index());
}
std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

}  // namespace wg
