#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>

#include <sched.h>
#include <unistd.h>

#include <widegrad/autograd/modes.h>
#include <widegrad/config.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/backends.h>
#include <widegrad/dist/launch.h>
#include <widegrad/dist/rendezvous/roster.h>

namespace wg::dist {
namespace {

std::atomic<int> local_rank_count = 1;

/// Containers on different machines can share a host name, so the kernel's boot id goes with it.
std::string machine_identity() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return fmt::format("{}/{}", name.data(), boot);
}

/// Ranks that the launcher has bound to cores of their own keep them all.
void share_cores(Roster& roster) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  const std::string mine =
      machine_identity() + std::string(reinterpret_cast<const char*>(&cores), sizeof cores);
  const auto sharers = static_cast<int>(std::ranges::count(roster.all_gather(mine), mine));
  if (process_variable("OMP_NUM_THREADS").empty()) {
    set_num_threads(std::max(1, device_info(Device::cpu()).processors / sharers));
  }
}

/// Whether some ranks are on one GPU. Refuses that unless it is `allowed`, and a mix of GPUs and CPUs.
bool find_shared_gpu(Roster& roster, Device device, bool allowed) {
  const std::vector<std::string> gpus =
      roster.all_gather(device.is_cpu() ? "" : machine_identity() + " " + device_info(device).bus_id);
  bool shared = false;
  for (auto gpu = gpus.begin() + 1; gpu != gpus.end(); ++gpu) {
    const auto rank = gpu - gpus.begin();
    WG_REQUIRE(gpu->empty() == gpus[0].empty(),
               "rank {} runs on a GPU but rank {} on the CPU; ask for the device cuda on all ranks, "
               "to see why it has none",
               gpu->empty() ? 0 : rank, gpu->empty() ? rank : 0);
    const auto twin = std::find(gpus.begin(), gpu, *gpu);
    if (gpu->empty() || twin == gpu) continue;
    WG_REQUIRE(
        allowed,
        "rank {} and rank {} are on the same GPU (bus id {}), and NCCL needs one each; start no more ranks "
        "on a machine than it has GPUs, and check CUDA_VISIBLE_DEVICES and the device that each asks for. "
        "For a test, let the ranks share a GPU",
        twin - gpus.begin(), rank, gpu->substr(gpu->rfind(' ') + 1));
    shared = true;
  }
  return shared;
}

}  // namespace

bool launched() {
  const Placement placement = read_placement();
  return placement.size > 1 || placement.launcher == "widegrad";
}

int ranks_on_this_machine() { return local_rank_count; }

std::string shared_memory_problem(int ranks, const std::filesystem::path& folder) {
  constexpr int64_t kPerRank = 34'000'000;
  std::error_code error;
  const auto room = static_cast<int64_t>(std::filesystem::space(folder, error).available);
  if (ranks < 2 || (!error && room >= ranks * kPerRank)) return "";
  return fmt::format("{} has {} free, and NCCL may need {} for {} ranks; give a container --shm-size=1g",
                     folder.string(), format_bytes(error ? 0 : room), format_bytes(ranks * kPerRank), ranks);
}

std::shared_ptr<Communicator> join(const JoinOptions& options) {
  const Placement placement = read_placement();
  const double timeout = read_timeout(options.timeout_seconds);
  if (placement.size > 1) logging::set_prefix(fmt::format("rank {}: ", placement.rank));
  const bool wraps = options.share_gpu && options.device != "cpu" && cuda_device_count() > 0;
  const Device device = select_device(
      options.device, wraps ? placement.local_rank % cuda_device_count() : placement.local_rank);
  if (placement.size == 1) return Communicator::alone(device);

  wg::detail::set_random_rank(placement.rank);
  logging::debug("joining run \"{}\" of {} ranks on {}", placement.run, placement.size, device);
  auto roster = std::make_unique<Roster>(placement, timeout);
  const std::string address = roster->find_own_address();
  const std::string machine = machine_identity();
  local_rank_count = static_cast<int>(std::ranges::count(roster->all_gather(machine), machine));
  share_cores(*roster);
  [[maybe_unused]] const bool shared = find_shared_gpu(*roster, device, options.share_gpu);
#if WG_WITH_CUDA
  if (device.is_cuda()) {
    const std::string problem =
        shared || placement.local_rank > 0 ? "" : shared_memory_problem(local_rank_count);
    if (!problem.empty()) logging::warning("{}", problem);
    return connect_nccl(std::move(roster), address, device, shared);
  }
#endif
#ifdef WG_WITHOUT_GLOO
  refuse(
      "several ranks on the CPU need Gloo, which this build lacks; install it and build again, or run one "
      "rank");
#else
  return connect_gloo(std::move(roster), address);
#endif
}

}  // namespace wg::dist
