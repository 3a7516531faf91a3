// How a process joins the run that launched it, and the supervisor that launches a run on one machine.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <widegrad/dist/communicator.h>

namespace wg::dist {

/// Whether supervise() started this process, or torchrun, srun or mpirun did as one of several.
bool launched();

struct JoinOptions {
  /// As for select_device(): "auto", "cpu", "cuda" or "cuda:N".
  std::string device = "auto";
  /// The longest wait for another rank. By default the environment variable WIDEGRAD_TIMEOUT, or else 600.
  std::optional<double> timeout_seconds;
  /// Lets a machine have more ranks than GPUs. NCCL then takes each rank for a machine of its own and sends
  /// through sockets, which is slow, so this is for tests and for checking an installation.
  bool share_gpu = false;
};

/// Finds this process's rank in its launcher's environment variables, selects its device and meets the other
/// ranks. With no launcher the process runs alone. With several ranks, log lines start with the rank from
/// here on, and ranks that share a machine share its cores, unless the user has set OMP_NUM_THREADS; a later
/// set_num_threads() overrides that. Call it once, early in main(), and after any set_deterministic().
std::shared_ptr<Communicator> join(const JoinOptions& options = {});

/// How many ranks of this process's run are on its machine. It is 1 before join().
int ranks_on_this_machine();

/// What is wrong with this machine's /dev/shm for that many ranks under NCCL. Empty if nothing is.
std::string shared_memory_problem(int ranks, const std::filesystem::path& folder = "/dev/shm");

/// The signals that ask a run to stop: SIGINT, SIGTERM, SIGUSR1, and SIGHUP unless nohup has it ignored.
std::vector<int> stop_signals();

inline constexpr int kMaxLocalRanks = 256;

/// Runs `command` (a program and its arguments) as `ranks` processes on this machine, and returns the status
/// to exit with: 0 if all succeed, 2 if one reports bad input, otherwise 1. Once a rank fails the others are
/// ended, and once one finishes all but rank 0 have WIDEGRAD_TIMEOUT to do so too. None outlives this
/// process, however it dies. Meanwhile stop_signals() go to the ranks, and to `on_signal`, in place of this
/// program's handlers.
///
///     if (ranks > 1 && !dist::launched()) return dist::supervise(ranks, dist::own_command());
///     auto communicator = dist::join();
int supervise(int ranks, const std::vector<std::string>& command,
              const std::function<void(int)>& on_signal = {});

/// The path of this program, followed by the arguments that it was started with.
std::vector<std::string> own_command();

}  // namespace wg::dist
