#include <algorithm>

#include <widegrad/apps/jobs/machine.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/launch.h>

namespace wg::train {
namespace {

void log_device(Device device, int ranks) {
  logging::info("device {} ({}){}{}", device, device_info(device).name,
                device.is_cpu() ? ", " + format_count(num_threads(), "thread") : "",
                ranks > 1 ? ", " + format_count(ranks, "rank") : "");
}

/// How many ranks use this rank's device.
int ranks_on(Device own, const Machine& machine) {
  if (own.is_cpu()) return dist::ranks_on_this_machine();
  if (!machine.share_gpu) return 1;
  return static_cast<int>(ceil_div(dist::ranks_on_this_machine(),
                                   machine.device->starts_with("cuda:") ? 1 : cuda_device_count()));
}

}  // namespace

bool Machine::starts_ranks() const { return ranks.value_or(1) > 1 && !communicator && !dist::launched(); }

int Machine::supervise() const {
  const int count = ranks.value_or(1);
  WG_REQUIRE(count <= dist::kMaxLocalRanks,
             "--ranks {}: one machine runs at most {}; start more with torchrun, srun or mpirun", count,
             dist::kMaxLocalRanks);
  return dist::supervise(count, dist::own_command());
}

void Machine::use_threads() const { set_num_threads(threads.value_or(std::min(num_threads(), kMaxThreads))); }

std::shared_ptr<dist::Communicator> Machine::join() const {
  WG_REQUIRE(!starts_ranks(),
             "the job asks for {} ranks, and this process is alone; start the others with `if "
             "(job.machine.starts_ranks()) return job.machine.supervise();`",
             ranks.value_or(1));
  // A launcher's ranks have one meeting at a time, so jobs that overlap share it.
  static std::weak_ptr<dist::Communicator> meeting;
  std::shared_ptr<dist::Communicator> joined = communicator ? communicator : meeting.lock();
  if (!joined) joined = dist::join({.device = device, .share_gpu = share_gpu});
  const int size = joined->size();
  if (size > 1 && !communicator) meeting = joined;
  WG_REQUIRE(ranks.value_or(size) == size, "--ranks is {}, but the launcher started {}; leave the flag out",
             ranks.value_or(size), size);
  use_threads();
  if (joined->rank() == 0) log_device(joined->device(), size);
  return joined;
}

std::shared_ptr<dist::Communicator> Machine::meet() const {
  if (!communicator && !dist::launched()) return nullptr;
  std::shared_ptr<dist::Communicator> joined = join();
  joined->all_gather_text("", "starting a job");
  return joined;
}

Device Machine::select() const {
  const Device selected = communicator ? communicator->device() : select_device(*device);
  use_threads();
  log_device(selected, 1);
  return selected;
}

int64_t Machine::memory_per_rank(const dist::Communicator& joined) const {
  const Device own = joined.device();
  return own.is_cpu() ? usable_memory(own, ranks_on(own, *this)) : usable_memory(own) / ranks_on(own, *this);
}

int64_t Machine::free_memory_per_rank(dist::Communicator& joined) const {
  const int64_t own = free_memory(joined.device(), ranks_on(joined.device(), *this));
  int64_t least = memory_per_rank(joined);
  for (const std::string& text : joined.all_gather_text(fmt::to_string(own), "free memory"))
    least = std::min<int64_t>(least, std::stoll(text));
  return least;
}

int Machine::threads_for_one_rank() const {
  if (threads || !dist::launched() || std::getenv("OMP_NUM_THREADS") != nullptr) return num_threads();
  return std::min(device_info(Device::cpu()).processors, kMaxThreads);
}

}  // namespace wg::train
