#include <charconv>
#include <cstdlib>

#include <widegrad/core/error.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/rendezvous/channel.h>
#include <widegrad/dist/rendezvous/placement.h>

namespace wg::dist {
namespace {

constexpr int kMostRanks = 65536;
constexpr int kHighestPort = 65535;

template <class T>
std::optional<T> parse_variable(const std::string& text) {
  T value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

std::optional<int> whole_variable(const Environment& environment, const char* name, int least, int most) {
  const std::string text = environment(name);
  if (text.empty()) return std::nullopt;
  const std::optional<int> value = parse_variable<int>(text);
  WG_REQUIRE(value && *value >= least && *value <= most,
             "the environment variable {} is \"{}\", but must be a whole number from {} to {}", name,
             excerpt(text), least, most);
  return value;
}

/// The first host of a Slurm list such as "gpu[07-09,12],login".
std::string first_slurm_host(std::string list) {
  // Each pair of brackets before the first comma gives way to its first number.
  for (size_t open = list.find('['); open < list.find(','); open = list.find('[')) {
    const std::string numbers = list.substr(open + 1, list.find(']', open) - open - 1);
    list.replace(open, numbers.size() + 2, numbers.substr(0, numbers.find_first_of(",-")));
  }
  return list.substr(0, list.find(','));
}

struct LauncherVariables {
  const char* launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  std::vector<const char*> identity;
};

/// Innermost first: torchrun and mpirun both run under srun, and hand its variables down.
std::vector<LauncherVariables> known_launchers() {
  return {
      {"widegrad", "WIDEGRAD_RANK", "WIDEGRAD_RANKS", "WIDEGRAD_RANK", "WIDEGRAD_RANKS", {}},
      {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID"}},
      {"mpirun",
       "OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
      // sbatch sets SLURM_PROCID and SLURM_NTASKS without starting any peers; only srun sets a step's count.
      {"srun",
       "SLURM_PROCID",
       "SLURM_STEP_NUM_TASKS",
       "SLURM_LOCALID",
       nullptr,
       {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"}},
  };
}

int meeting_port(const Environment& environment, const Placement& placement) {
  if (const auto port = whole_variable(environment, "WIDEGRAD_PORT", 1, kHighestPort)) return *port;
  const std::optional<int> master = whole_variable(environment, "MASTER_PORT", 1, kHighestPort);
  // Below the range that Linux hands out to outgoing connections.
  if (!master)
    return 20000 + static_cast<int>(std::stoull(checksum(as_bytes(placement.run)), nullptr, 16) % 9000);
  // torchrun itself listens on MASTER_PORT.
  if (environment("TORCHELASTIC_RUN_ID").empty()) return *master;
  return *master == kHighestPort ? *master - 1 : *master + 1;
}

void find_meeting_point(const Environment& environment, const LauncherVariables& names,
                        Placement& placement) {
  placement.run = placement.launcher;
  const auto identify_by = [&](const char* name) {
    if (const std::string value = environment(name); !value.empty()) placement.run += "/" + value;
  };
  for (const char* name : names.identity) identify_by(name);
  identify_by("MASTER_PORT");
  identify_by("WIDEGRAD_RUN_ID");

  std::string host = environment("MASTER_ADDR");
  std::optional<bool> one_machine;
  if (names.local_size == nullptr) {
    if (host.empty()) host = first_slurm_host(environment("SLURM_STEP_NODELIST"));
    if (const auto nodes = whole_variable(environment, "SLURM_STEP_NUM_NODES", 1, kMostRanks)) {
      one_machine = *nodes == 1;
    }
  } else if (const auto local_size = whole_variable(environment, names.local_size, 1, placement.size)) {
    one_machine = *local_size == placement.size;
  }
  if (one_machine.value_or(host.empty() || is_loopback(host))) {
    // Each torchrun counts its own restarts, so across machines the counts can differ within one run.
    identify_by("TORCHELASTIC_RESTART_COUNT");
    return;
  }
  WG_REQUIRE(!host.empty(),
             "{} spread the ranks over several machines without saying where rank 0 is; set MASTER_ADDR to "
             "that machine's name for every rank{}",
             placement.launcher, placement.launcher == "mpirun" ? " (mpirun -x MASTER_ADDR=NAME)" : "");
  placement.host = host;
  placement.port = meeting_port(environment, placement);
}

}  // namespace

std::string process_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Placement read_placement(const Environment& environment) {
  for (const LauncherVariables& names : known_launchers()) {
    // Job scripts often export WORLD_SIZE for whichever launcher follows, so a size alone proves nothing.
    if (environment(names.rank).empty() || environment(names.size).empty()) continue;
    Placement placement{.launcher = names.launcher};
    placement.size = whole_variable(environment, names.size, 1, kMostRanks).value_or(1);
    placement.rank = whole_variable(environment, names.rank, 0, placement.size - 1).value_or(0);
    placement.local_rank =
        whole_variable(environment, names.local_rank, 0, kMostRanks).value_or(placement.rank);
    if (placement.size > 1) find_meeting_point(environment, names, placement);
    return placement;
  }
  WG_REQUIRE(whole_variable(environment, "RANK", 0, kMostRanks).value_or(0) == 0,
             "the environment variable RANK is set but WORLD_SIZE is not; set both, or neither to run alone");
  return {};
}

double read_timeout(std::optional<double> option, const Environment& environment) {
  constexpr double kLongest = 1e7;
  const std::string text = option ? fmt::to_string(*option) : environment("WIDEGRAD_TIMEOUT");
  if (text.empty()) return 600;
  const double seconds = parse_variable<double>(text).value_or(0);
  WG_REQUIRE(seconds > 0 && seconds <= kLongest,
             "{} is \"{}\", but must be a number of seconds above 0, up to {}",
             option ? "the timeout" : "the environment variable WIDEGRAD_TIMEOUT", excerpt(text), kLongest);
  return seconds;
}

}  // namespace wg::dist
