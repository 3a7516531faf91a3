// The settings of a Trainer.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include <widegrad/apps/run/manifest.h>
#include <widegrad/apps/run/metrics.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/optimizer.h>
#include <widegrad/optim/schedule.h>

namespace wg::train {

struct Options {
  static constexpr int64_t kMaxBatch = 1 << 24;
  static constexpr int64_t kMaxSteps = int64_t{1} << 36;

  optim::Schedule schedule = {.steps = 1000};  ///< Its `steps` is the length of the run.
  int64_t batch = 16;                          ///< Examples per step, over all ranks.
  int64_t micro_batch = 0;  ///< The most examples in one forward pass; 0 for a rank's whole share.
  optim::Rule rule = optim::adamw();
  optim::Options optimizer;  ///< The recipe, weight decay, clipping and so on. Its seed is the one below.
  uint64_t seed = 0;         ///< For the order of the data, dropout and stochastic rounding.

  int64_t val_every = 0;     ///< Validation follows the last step, and every step that this divides.
  int64_t val_examples = 0;  ///< Of a larger validation set, this many, evenly spaced; 0 for no limit.
  int64_t stop_after = 0;    ///< Ends the run after this step, without changing the schedule.

  /// Where metrics and checkpoints go, and where a run resumes from. Empty keeps everything in memory. With a
  /// folder, dist::stop_signals() make run() save and return.
  std::filesystem::path folder;
  int64_t save_every = 0;  ///< A checkpoint follows the last step, and every step that this divides.
  int64_t keep = 2;        ///< The number of checkpoints to keep, beside the best; 0 keeps all.
  bool tensorboard = false;
  /// What identifies the model, beyond the names and shapes of its parameters. Resuming with others is
  /// refused.
  Facts model_facts;
  /// More settings to record. Resuming with others logs the difference.
  Facts settings;

  /// Captures the second step as a CUDA graph and replays it. The loss function then has to do the same
  /// device work for every batch.
  bool cuda_graph = false;
  bool profile = false;        ///< Logs the time per kernel at the end.
  bool verbose = true;         ///< Shows progress, and logs validation and checkpoints.
  int64_t log_every = 0;       ///< Also logs a line for every step that this divides.
  double flops_per_token = 0;  ///< For MFU. A token is an element of an example's target.
  double peak_flops = 0;       ///< Of one device, per second; 0 looks the GPU up by name.

  /// Called after each step and its validation, and before its checkpoint, with the model and optimizer as
  /// that step left them. On a GPU this and on_gradients make every rank's host wait once per step.
  std::function<void(const StepMetrics&)> on_step;

  /// What a fact of the model, the data or the settings means where a checkpoint lacks it. A program that
  /// begins to record a fact puts its former value here, and its earlier runs still resume.
  Facts default_facts;

  /// Called on every rank before each update, with the whole gradient of the step's mean loss. It may change
  /// the gradients: see optim::GradientHook. Set it on all ranks or none, and not with cuda_graph.
  std::function<void(int64_t step, const optim::Gradients&)> on_gradients;

  /// Leaves frozen parameters out of the optimizer and of checkpoints. They keep their dtype and their
  /// memory, and every rank has to load them itself, on a resume too. Stage 3 still shards them, in the
  /// recipe's dtype. Without this, checkpoints leave out only the base of a model with LoRA.
  bool trained_only = false;
  /// More to record of where the run goes on. Resuming with others logs the difference, without a warning.
  Facts layout = {};

  bool validates_first = false;  ///< Also validates before step 1, for StepMetrics::initial_val_loss.
  /// Training waits only while a checkpoint is copied to host memory, if there is room for that. The one that
  /// ends run() is whole when that returns.
  bool saves_in_background = true;
  /// Ends run() once the loss has stayed blown up for this many steps, or as many again; 0 for never.
  int64_t most_blown_steps = 0;
  Facts job = {};  ///< Internal: Manifest::job.
};

}  // namespace wg::train
