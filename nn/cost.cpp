#include <algorithm>

#include <widegrad/autograd/modes.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/cost.h>
#include <widegrad/nn/peft.h>

namespace wg::nn {

Cost measure_cost(const ModelSpec& spec, const Workload& workload) {
  // The head takes a step for each chunk of rows, so a larger micro-batch is scaled up from one of this size.
  constexpr int64_t kMostTracedTokens = int64_t{1} << 22;
  WG_REQUIRE(workload.micro_batch > 0 && workload.seq_len > 0 &&
                 double(workload.micro_batch) * double(workload.seq_len) <= 0x1p40,
             "a micro-batch needs from 1 to 2^40 tokens, got {} sequences of {}", workload.micro_batch,
             workload.seq_len);
  const int64_t batch = std::clamp<int64_t>(kMostTracedTokens / workload.seq_len, 1, workload.micro_batch);

  const ShapesOnly shapes(workload.device);
  const GradScope recording(true);
  const RandomScope unseen({});
  const std::unique_ptr<LanguageModel> model =
      spec.build({.dtype = workload.dtype,
                  .device = Device::cpu(),
                  .dropout = workload.dropout,
                  .recompute = workload.recompute,
                  .recompute_activations = workload.recompute_activations});
  if (workload.lora != nullptr) {
    add_lora(*model, *workload.lora, peft_sites(spec));
    model->to(workload.dtype);  // as the optimizer does
  }
  if (workload.fp8) use_fp8(*model);
  int64_t state = 0;
  for (const auto& [name, parameter] : model->parameters()) {
    state += parameter.value().nbytes();
    if (!parameter.requires_grad()) continue;
    const Tensor gradient = Tensor::empty(parameter.shape(), parameter.grad_dtype());
    parameter.bind_grad(gradient);
    state += gradient.nbytes();
  }

  ShapesOnly::Counts& counts = shapes.counts();
  counts.peak_bytes = counts.live_bytes;
  counts.flops = 0;
  const RandomScope of_the_pass({});
  const Tensor tokens = Tensor::empty({batch, workload.seq_len}, DType::int32);
  const Variable loss = model->loss(tokens, Tensor::empty_like(tokens), Reduction::sum);
  if (loss.requires_grad()) loss.backward();
  Cost cost{.flops_per_token = counts.flops / double(tokens.numel()),
            .draws_random_numbers = wg::detail::modes().random.draws > 0,
            .kept_bytes = counts.live_bytes - state};
  // A model may take more in validation, as one does that drops tokens only in training.
  const NoGrad no_grad;
  model->eval();
  model->loss(tokens, tokens, Reduction::sum);
  const double bytes = double(counts.peak_bytes - state) * (double(workload.micro_batch) / double(batch));
  cost.activation_bytes = static_cast<int64_t>(std::min(bytes, 0x1p62));
  return cost;
}

}  // namespace wg::nn
