#include <algorithm>

#include <widegrad/apps/data/prefetch.h>
#include <widegrad/apps/run/progress.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/step_runner.h>
#include <widegrad/apps/train/tally.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/modes.h>

namespace wg::train {

Evaluation evaluate(nn::Module& model, const LossFunction& loss, const data::Dataset& data,
                    dist::Communicator& communicator, const EvaluateOptions& options) {
  WG_REQUIRE(options.micro_batch >= 1, "evaluate: micro_batch must be at least 1, got {}",
             options.micro_batch);
  const int64_t size = data.size();
  const int64_t count = options.max_examples > 0 ? std::min(size, options.max_examples) : size;
  const Share share = share_of(count, communicator);
  const int64_t batches = ceil_div(share.size(), options.micro_batch);
  const LossFunction checked = checked_loss(loss);
  const auto examples = [&](int64_t number) {
    const int64_t first = share.begin + number * options.micro_batch;
    std::vector<int64_t> indices(std::min(options.micro_batch, share.end - first));
    int64_t place = first;
    for (int64_t& index : indices)
      index = static_cast<int64_t>(__extension__ __int128{place++} * size / count);
    return indices;
  };

  double sum = 0, targets = 0;
  NamedValues own;
  const auto run_share = [&] {
    if (batches == 0) return;
    const NoGrad no_grad;
    const nn::EvalScope eval_mode(model);
    std::optional<Progress> progress;
    if (options.verbose && communicator.rank() == 0) progress.emplace("eval", batches);
    data::Prefetcher input(data, communicator.device(), std::min(options.micro_batch, share.size()), batches,
                           examples);
    for (int64_t number = 0; number < batches; ++number) {
      wg::detail::MetricSums logged(communicator.device());
      sum += logged.collect([&] { return checked(input.next()); }).item();
      logged.settle();
      for (const auto& [name, value] : logged.sums()) own[name] += value.item();
      targets += static_cast<double>(data::count_targets(data, examples(number)));
      if (progress) progress->update(number + 1, fmt::format("loss {:.4f}", sum / std::max(targets, 1.0)));
    }
  };
  // A fault in one rank's share is every rank's, so that they can still save together.
  NamedValues named = sum_over_ranks(communicator, "validation", [&] {
    optim::with_weights(model.parameters(), communicator, run_share);
    return own;
  });

  const Tensor totals = Tensor::from_vector<double>({sum, targets}, {2}, DType::fp64, communicator.device());
  communicator.all_reduce(totals, "validation loss").wait();
  communicator.synchronize("validation loss");
  const std::vector<double> total = totals.to_vector<double>();
  return {.loss = total[0] / std::max(total[1], 1.0),
          .targets = static_cast<int64_t>(total[1]),
          .named = per_target(std::move(named), static_cast<int64_t>(total[1]))};
}

}  // namespace wg::train
