// Trainer: the training loop for any module, loss and data, with sharding, accumulation, validation, metrics
// and checkpoints. Results do not depend on the ranks or the micro-batch, beyond the order of sums.
//
//   train::Trainer(model, train::token_loss(model), data, &validation, {.folder = "run"},
//   dist::join()).run();
#pragma once

#include <memory>
#include <optional>

#include <widegrad/apps/train/objective.h>
#include <widegrad/apps/train/options.h>

namespace wg::train {

class RunFolder;

/// Every rank makes the same calls with the same options.
class Trainer {
 public:
  /// Moves `model` to the communicator's device, hands its parameters to an optimizer, and resumes from the
  /// newest intact checkpoint in options.folder if there is one. With no communicator it runs alone, where
  /// the model is. The model and the data outlive the trainer; `validation` may be null.
  Trainer(nn::Module& model, LossFunction loss, const data::Dataset& data, const data::Dataset* validation,
          Options options = {}, std::shared_ptr<dist::Communicator> communicator = {});
  /// The same for an objective with a count or companions of its own. `folder` is internal: for a job, which
  /// has opened options.folder already to put the data's tokens there.
  Trainer(nn::Module& model, Objective objective, const data::Dataset& data, const data::Dataset* validation,
          Options options = {}, std::shared_ptr<dist::Communicator> communicator = {},
          std::shared_ptr<RunFolder> folder = {});
  ~Trainer();
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;

  /// Trains until the last step, Options::stop_after, a signal or request_stop(). Returns the metrics of the
  /// step that it ended on, or none if there was nothing left to do. A model that is in evaluation mode is
  /// put in training mode.
  std::optional<StepMetrics> run();

  /// Makes run() save and return: at once if on_step calls it in a run of one rank, otherwise within two
  /// steps. Any rank or thread may call it. Calling run() again goes on from there.
  void request_stop();

  /// The steps taken so far, with those before a resume.
  int64_t step() const;
  /// Says how, if the loss has blown up and is still there, and which checkpoint came before. Otherwise
  /// empty.
  std::string blow_up() const;
  /// A path for files of your own in the run's folder. Unlike Options::folder it follows the folder when that
  /// is moved, and it is valid only in this process. Empty without a folder.
  std::filesystem::path folder() const;
  optim::Optimizer& optimizer();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace wg::train
