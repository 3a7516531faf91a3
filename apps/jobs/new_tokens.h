// The tokens of a chat format that a base model has never learned, such as its end of turn. Internal.
#pragma once

#include <widegrad/apps/jobs/training_data.h>

namespace wg::train {

struct NewTokens {
  std::vector<int32_t> ids;
  /// The end of text and the end of turn, if the second is to start as the first. Both mean that the model
  /// stops.
  std::optional<std::pair<int32_t, int32_t>> ends = {};
};

/// Finds them at a run's start, and has a LoRA adapter train their rows. A run that goes on trains what it
/// did, and gets none. Collective.
NewTokens train_new_tokens(OpenJob& open, const TrainingData& data, dist::Communicator& communicator);

}  // namespace wg::train
