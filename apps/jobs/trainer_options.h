// From a job's settings to its Trainer's, with the defaults that depend on the model and the data. Internal.
#pragma once

#include <widegrad/apps/jobs/training_data.h>

namespace wg::train {

/// The default for a model that starts from random weights.
double rate_for_new_weights(const nn::ModelSpec& spec);

/// Refuses settings that contradict each other.
void require_trainable(const OpenJob& open);

/// Settles what has to be known before the data is read: the rate, and how the data is divided.
void settle_before_data(OpenJob& open);
/// Settles the rest: the batch, the steps, and how often to validate and save.
void settle_for_data(OpenJob& open, const TrainingData& data);

/// Of a settled job, all but the micro-batch.
Options trainer_options(const OpenJob& open, const TrainingData& data);

}  // namespace wg::train
