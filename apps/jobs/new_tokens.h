// The tokens of a chat format that a base model has never learned, such as its end of turn. Internal.
#pragma once

#include <widegrad/apps/jobs/training_data.h>

namespace wg::train {

struct NewTokens {
  /// The end of text and the end of turn, if the second is to start as the first. Both mean that the model
  /// stops.
  std::optional<std::pair<int32_t, int32_t>> ends = {};
  /// The rate of an adapter's rows over the run's. They start from nothing, as the weights of a new model do.
  double lr_scale = 1;
};

/// Among a job's facts: NewTokens::lr_scale, unless that is 1.
inline constexpr const char* kRowRateFact = "row-lr-scale";

/// Finds them at a run's start, and has a LoRA adapter train their rows. A run that goes on trains what it
/// did. Collective.
NewTokens train_new_tokens(OpenJob& open, const TrainingData& data,
                           const std::shared_ptr<dist::Communicator>& communicator);

}  // namespace wg::train
