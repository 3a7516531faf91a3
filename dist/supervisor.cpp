#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <thread>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <widegrad/core/log.h>
#include <widegrad/dist/launch.h>
#include <widegrad/dist/rendezvous/placement.h>

namespace wg::dist {
namespace {

constexpr int kCannotExecute = 127;

/// After one rank fails, the others get this long to say what they saw.
constexpr std::chrono::milliseconds kTimeToReport{3000};

// One bit per signal number.
std::atomic<uint32_t> signals_caught = 0, signals_to_forward = 0;

/// Catches the signals to forward, until the result is destroyed.
wg::detail::ScopeExit relay_signals() {
  std::map<int, struct sigaction> previous;
  struct sigaction action {};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int signal, siginfo_t* origin, void* /*context*/) {
    signals_caught |= 1U << signal;
    // The terminal sends Ctrl-C to the ranks itself.
    if (signal != SIGINT || origin->si_code != SI_KERNEL) signals_to_forward |= 1U << signal;
  };
  for (const int signal : stop_signals()) sigaction(signal, &action, &previous[signal]);
  // A process that inherits an ignored SIGCHLD cannot read its children's statuses.
  const struct sigaction standard {};
  sigaction(SIGCHLD, &standard, &previous[SIGCHLD]);
  return wg::detail::ScopeExit([previous] {
    for (const auto& [signal, earlier] : previous) sigaction(signal, &earlier, nullptr);
  });
}

std::vector<char*> null_terminated(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// The ranks that are still running. None outlives this object.
class LocalRanks : wg::detail::Scoped {
 public:
  ~LocalRanks() {
    send(SIGKILL);
    for (const auto& [rank, process] : processes_) waitpid(process, nullptr, 0);
  }

  bool empty() const { return processes_.empty(); }
  int last() const { return processes_.rbegin()->first; }

  void start(int rank, std::vector<std::string> command, std::vector<std::string> variables) {
    variables.push_back(fmt::format("WIDEGRAD_RANK={}", rank));
    const std::vector<char*> arguments = null_terminated(command), environment = null_terminated(variables);
    const pid_t supervisor = getpid(), process = fork();
    WG_ENSURE(process >= 0, "cannot start rank {}: {}", rank, std::strerror(errno));
    if (process == 0) {
      // The kernel ends the rank when the supervisor dies, which it may have done already.
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() == supervisor) execvpe(arguments[0], arguments.data(), environment.data());
      _exit(kCannotExecute);
    }
    processes_[rank] = process;
  }

  void send(int signal) const {
    for (const auto& [rank, process] : processes_) kill(process, signal);
  }

  /// The wait status of each rank that has ended since the last call.
  std::map<int, int> reap() {
    std::map<int, int> ended;
    std::erase_if(processes_, [&](const auto& entry) {
      int status = 0;
      if (waitpid(entry.second, &status, WNOHANG) != entry.second) return false;
      ended[entry.first] = status;
      return true;
    });
    return ended;
  }

 private:
  std::map<int, pid_t> processes_;
};

std::vector<std::string> rank_environment(int ranks) {
  std::random_device entropy;
  std::vector<std::string> variables{fmt::format("WIDEGRAD_RANKS={}", ranks),
                                     fmt::format("WIDEGRAD_RUN_ID={:08x}{:08x}", entropy(), entropy())};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry, name = variable.substr(0, variable.find('='));
    if (name != "WIDEGRAD_RANK" && name != "WIDEGRAD_RANKS" && name != "WIDEGRAD_RUN_ID") {
      variables.emplace_back(variable);
    }
  }
  return variables;
}

/// Logs what the rank could not say for itself, and returns 1, or 2 for bad input.
int judge_failure(int rank, int status, const std::string& program) {
  if (WIFSIGNALED(status)) {
    logging::error("rank {} was ended by signal {} ({})", rank, WTERMSIG(status),
                   strsignal(WTERMSIG(status)));
    return 1;
  }
  const int code = WEXITSTATUS(status);
  if (code == kCannotExecute) {
    logging::error("rank {} could not run {}", rank, program);
  } else if (code > 2) {
    logging::error("rank {} exited with status {}", rank, code);
  }
  return code == 2 ? 2 : 1;
}

}  // namespace

std::vector<int> stop_signals() {
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN) return {SIGINT, SIGTERM, SIGUSR1};
  return {SIGINT, SIGTERM, SIGUSR1, SIGHUP};
}

int supervise(int ranks, const std::vector<std::string>& command, const std::function<void(int)>& on_signal) {
  WG_REQUIRE(ranks >= 1 && ranks <= kMaxLocalRanks, "the number of ranks must be from 1 to {}, got {}",
             kMaxLocalRanks, ranks);
  WG_REQUIRE(!command.empty(), "supervise: the command is empty");
  const double timeout = read_timeout({});
  const auto time_to_finish =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout));
  const auto relay = relay_signals();
  const std::vector<int> signals = stop_signals();
  const std::vector<std::string> variables = rank_environment(ranks);
  LocalRanks running;
  for (int rank = 0; rank < ranks; ++rank) running.start(rank, command, variables);

  int result = 0;
  auto deadline = std::chrono::steady_clock::time_point::max();
  // Rank 0 may go on alone for as long as it likes.
  while (!running.empty() &&
         (std::chrono::steady_clock::now() < deadline || (result == 0 && running.last() == 0))) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    for (const auto& [rank, status] : running.reap()) {
      if (status != 0) result = std::max(result, judge_failure(rank, status, command[0]));
      deadline = std::min(deadline,
                          std::chrono::steady_clock::now() + (status == 0 ? time_to_finish : kTimeToReport));
    }
    const uint32_t to_forward = signals_to_forward.exchange(0), caught = signals_caught.exchange(0);
    for (const int signal : signals) {
      if ((to_forward >> signal & 1U) != 0) running.send(signal);
      if ((caught >> signal & 1U) != 0 && on_signal) on_signal(signal);
    }
  }
  if (result != 0 || running.empty()) return result;
  logging::error(
      "rank {} was still running {:g} s after another had finished; WIDEGRAD_TIMEOUT sets how long it may",
      running.last(), timeout);
  return 1;
}

std::vector<std::string> own_command() {
  std::vector<std::string> command;
  std::ifstream arguments("/proc/self/cmdline");
  for (std::string argument; std::getline(arguments, argument, '\0');) command.push_back(argument);
  WG_ENSURE(!command.empty(), "cannot read /proc/self/cmdline; is /proc mounted?");
  command[0] = std::filesystem::read_symlink("/proc/self/exe");
  return command;
}

}  // namespace wg::dist
