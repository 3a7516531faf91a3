// The mean loss of a model over a data set, shared out among the ranks.
#pragma once

#include <widegrad/apps/run/metrics.h>
#include <widegrad/apps/train/objective.h>
#include <widegrad/dist/communicator.h>

namespace wg::train {

struct EvaluateOptions {
  int64_t micro_batch = 16;
  int64_t max_examples = 0;  ///< Of a larger set, this many, evenly spaced; 0 for no limit.
  bool verbose = true;       ///< Shows progress.
};

struct Evaluation {
  double loss = 0;  ///< The sum divided by `count`, or 0 if that is.
  int64_t targets = 0;
  NamedValues named = {};  ///< Likewise for each name that log_metric() was given. Empty without a count.
  double count = 0;        ///< The objective's, which by default is `targets`.
};

/// Visits each example once, with dropout and gradients off. `model` and any companions are on the
/// communicator's device. Every rank calls it and gets the same result.
Evaluation evaluate(nn::Module& model, const Objective& objective, const data::Dataset& data,
                    dist::Communicator& communicator, const EvaluateOptions& options = {});
inline Evaluation evaluate(nn::Module& model, const LossFunction& loss, const data::Dataset& data,
                           dist::Communicator& communicator, const EvaluateOptions& options = {}) {
  return evaluate(model, Objective{.sum = loss}, data, communicator, options);
}

}  // namespace wg::train
