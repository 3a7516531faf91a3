// Where a job runs: its device, its threads and its ranks.
#pragma once

#include <optional>

#include <widegrad/apps/jobs/setting.h>
#include <widegrad/dist/communicator.h>

namespace wg::train {

struct Machine {
  static constexpr int kMaxThreads = 1024;

  Setting<std::string> device = Default<std::string>{"auto"};  ///< auto, cpu, cuda or cuda:N.
  std::optional<int> threads = {};  ///< By default the process's share of the cores.
  std::optional<int> ranks = {};    ///< By default 1, or the launcher's. See supervise().
  Setting<bool> share_gpu = Default{false};
  /// For a program that has called dist::join() itself. It takes the place of `device`.
  std::shared_ptr<dist::Communicator> communicator = {};

  /// Whether `ranks` asks for processes that no launcher has started.
  bool starts_ranks() const;
  /// Runs this program again as each of them, and returns the status to exit with:
  ///
  ///     if (job.machine.starts_ranks()) return job.machine.supervise();
  int supervise() const;

  /// Applies `threads`. The default goes the same way, so that it too is refused if that many cannot start.
  void use_threads() const;
  /// Meets the other ranks, if any, and logs the device.
  std::shared_ptr<dist::Communicator> join() const;
  /// The same among several ranks, and then all wait: what one of them wrote before is there for the others.
  /// Null for a process that is alone.
  std::shared_ptr<dist::Communicator> meet() const;
  /// Selects and logs the device, for work that one process does alone.
  Device select() const;

  /// What one rank can have of the device's memory.
  int64_t memory_per_rank(const dist::Communicator& joined) const;
  /// What is free of that on the rank that has least. Collective.
  int64_t free_memory_per_rank(dist::Communicator& joined) const;
  /// The threads for work that one rank does while the others wait: every core, unless a number was asked
  /// for.
  int threads_for_one_rank() const;
};

}  // namespace wg::train
