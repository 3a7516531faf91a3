// Job::train() in two parts, for a program that needs the model or the trainer in between or afterwards.
#pragma once

#include <widegrad/apps/jobs/job.h>
#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/train/trainer.h>

namespace wg::train {

/// Refuses what it can of a training job with no device and no data, as is worth doing before ranks start.
void check_training(const Job& job);

/// Every rank makes the same calls.
class Training {
 public:
  /// Opens the model and the data, plans the memory, and starts or resumes the run. If it refuses, the run's
  /// folder is as it was.
  explicit Training(const Job& job);
  ~Training();
  Training(Training&&) noexcept;
  Training& operator=(Training&&) noexcept;

  /// As Trainer::run().
  TrainResult run();

  nn::LanguageModel& model();
  const data::Tokenizer& tokenizer() const;
  Trainer& trainer();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace wg::train
