#include <algorithm>
#include <list>

#include <widegrad/apps/data/prefetch.h>
#include <widegrad/apps/run/progress.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/step_runner.h>
#include <widegrad/apps/train/tally.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/nn/auxiliary_loss.h>

namespace wg::train {

Evaluation evaluate(nn::Module& model, const Objective& objective, const data::Dataset& data,
                    dist::Communicator& communicator, const EvaluateOptions& options) {
  WG_REQUIRE(options.micro_batch >= 1, "evaluate: micro_batch must be at least 1, got {}",
             options.micro_batch);
  const int64_t size = data.size();
  const int64_t count = options.max_examples > 0 ? std::min(size, options.max_examples) : size;
  const Share share = share_of(count, communicator);
  const int64_t batches = ceil_div(share.size(), options.micro_batch);
  const std::vector<NamedParameter> parameters = detail::all_parameters(objective, model);
  const wg::detail::VariableSet subject = nn::detail::reporting_parameters(model);
  const auto examples = [&](int64_t number) {
    const int64_t first = share.begin + number * options.micro_batch;
    std::vector<int64_t> indices(std::min(options.micro_batch, share.end - first));
    int64_t place = first;
    for (int64_t& index : indices)
      index = static_cast<int64_t>(__extension__ __int128{place++} * size / count);
    return indices;
  };

  double sum = 0, targets = 0, counted = 0;
  NamedValues own;
  std::set<std::string> of_layers;
  const auto run_share = [&] {
    if (batches == 0) return;
    const NoGrad no_grad;
    const nn::EvalScope eval_mode(model);
    std::list<nn::EvalScope> companion_modes;
    for (nn::Module* companion : objective.companions) companion_modes.emplace_back(*companion);
    std::optional<Progress> progress;
    if (options.verbose && communicator.rank() == 0) progress.emplace("eval", batches);
    data::Prefetcher input(data, communicator.device(), std::min(options.micro_batch, share.size()), batches,
                           examples);
    for (int64_t number = 0; number < batches; ++number) {
      const data::Batch batch = input.next();
      wg::detail::MetricSums logged(communicator.device(), &subject);
      sum += logged.collect([&] { return detail::sum_of(objective, batch); }).item();
      logged.settle();
      of_layers.insert(logged.of_layers().begin(), logged.of_layers().end());
      for (const auto& [name, value] : logged.sums()) own[name] += value.item();
      targets += static_cast<double>(data::count_targets(data, examples(number)));
      counted = objective.count ? counted + detail::count_of(objective, batch).item() : targets;
      if (progress) progress->update(number + 1, fmt::format("loss {:.4f}", counted > 0 ? sum / counted : 0));
    }
  };
  // A fault in one rank's share is every rank's, so that they can still save together.
  const NamedValues named = sum_over_ranks(communicator, "validation", [&] {
    optim::with_weights(parameters, communicator, run_share);
    return own;
  });

  const Tensor totals =
      Tensor::from_vector<double>({sum, targets, counted}, {3}, DType::fp64, communicator.device());
  communicator.all_reduce(totals, "validation loss").wait();
  communicator.synchronize("validation loss");
  const std::vector<double> total = totals.to_vector<double>();
  return {.loss = total[2] > 0 ? total[0] / total[2] : 0,
          .targets = static_cast<int64_t>(total[1]),
          .named = means_of(named, total[2], of_layers, total[1]),
          .count = total[2]};
}

}  // namespace wg::train
