// The mean loss of a model over a data set, shared out among the ranks.
#pragma once

#include <tuple>

#include <widegrad/apps/train/options.h>
#include <widegrad/nn/module.h>

namespace wg::train {

struct EvaluateOptions {
  int64_t micro_batch = 16;
  int64_t max_examples = 0;  ///< Of a larger set, this many, evenly spaced; 0 for no limit.
  bool verbose = true;       ///< Shows progress.
};

struct Evaluation {
  double loss = 0;  ///< The mean over the targets; 0 if none count.
  int64_t targets = 0;
  NamedValues named = {};  ///< The mean of each name that log_metric() was given; empty if no target counts.

  /// For `auto [loss, targets] = evaluate(...)`.
  template <size_t I>
  auto& get() {
    return std::get<I>(std::tie(loss, targets));
  }
  template <size_t I>
  auto& get() const {
    return std::get<I>(std::tie(loss, targets));
  }
};

/// Visits each example once, with dropout and gradients off. `model` is on the communicator's device. Every
/// rank calls it and gets the same result.
Evaluation evaluate(nn::Module& model, const LossFunction& loss, const data::Dataset& data,
                    dist::Communicator& communicator, const EvaluateOptions& options = {});

}  // namespace wg::train

template <>
struct std::tuple_size<wg::train::Evaluation> : std::integral_constant<size_t, 2> {};
template <size_t I>
struct std::tuple_element<I, wg::train::Evaluation> : std::tuple_element<I, std::tuple<double, int64_t>> {};
