// One training step on one rank: queues its work, and reads its results back later. Internal.
#pragma once

#include <chrono>
#include <deque>
#include <optional>

#include <widegrad/apps/data/prefetch.h>
#include <widegrad/apps/train/objective.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/apps/train/tally.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/core/graph.h>
#include <widegrad/nn/auxiliary_loss.h>

namespace wg::train {

/// The examples [begin, end) that fall to one rank. Shares differ by one at most, and rank 0's is the
/// largest.
struct Share {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

Share share_of(int64_t examples, const dist::Communicator& communicator);

class StepRunner {
 public:
  using Clock = std::chrono::steady_clock;

  struct Queued {
    int64_t step, targets;
    double lr;
    optim::PendingStep report;
    Clock::time_point began, queued;
  };

  struct Outcome {
    StepMetrics metrics;
    double count;      ///< What the loss was divided by.
    bool stop_wanted;  ///< By any rank.
  };

  /// For at most `steps` steps, which take the examples from `position` on. The arguments outlive it.
  StepRunner(nn::Module& model, optim::Optimizer& optimizer, const Objective& objective,
             const data::Dataset& data, const Options& options, dist::Communicator& communicator,
             int64_t position, int64_t steps);

  /// Whether this rank can read the examples of its steps up to number `ahead`, where the next is 0. Waits
  /// for them.
  bool can_read(int64_t ahead);
  /// Throws what made can_read() false on any rank. Collective.
  void report_unreadable_data();

  /// Queues the next step, which has this number. On a GPU the host does not wait. This rank
  /// votes to stop if `stop_wanted`, which is asked at the end. Among several ranks it also does if it cannot
  /// read the second step after this one.
  Queued launch(int64_t step, const std::function<bool()>& stop_wanted);
  /// Waits for a step, but not for the one after it. Collect a step before launching the second one after it,
  /// and at the same point on every rank.
  Outcome collect(const Queued& queued);

 private:
  /// The examples at `count` positions of the run's order, from `first` on.
  std::vector<int64_t> examples(int64_t first, int64_t count) const;
  void weigh_by_count(const data::Batch& batch, int64_t targets);
  void run_micro_batches(const data::Batch& batch, int64_t step);
  std::map<std::string, Tensor> end_step(int64_t targets);
  optim::PendingStep run_step(const data::Batch& batch, int64_t step, double lr);
  optim::PendingStep replay_graph(const data::Batch& batch, int64_t step, double lr);
  void capture_graph(const data::Batch& batch);

  nn::Module& model_;
  optim::Optimizer& optimizer_;
  const Objective& objective_;
  const data::Dataset& data_;
  const Options& options_;
  dist::Communicator& communicator_;
  const Device device_;
  const Share share_;
  const int64_t first_position_, steps_;
  int64_t launched_ = 0;
  std::optional<data::Prefetcher> input_;
  std::deque<int64_t> targets_;  // of the coming steps that have been read
  std::exception_ptr data_failure_;
  Clock::duration data_wait_{};  // in can_read(), since the last launch

  // What changes from step to step lives on the device, where a captured graph sees it.
  Tensor weight_, step_number_, loss_sum_;
  Tensor count_, count_per_target_;  // of this rank's share and of the step, if the objective has its own
  const wg::detail::VariableSet subject_;
  wg::detail::MetricSums logged_;
  std::set<std::string> of_layers_;  // the metrics that are divided by the targets
  std::optional<Graph> graph_;

  Tally tally_;
  Clock::time_point last_collected_;
};

}  // namespace wg::train
