// What a Gpt with the standard layers takes, from its config. cost.h does the same for any model.
#pragma once

#include <widegrad/nn/cost.h>
#include <widegrad/nn/gpt_config.h>

namespace wg::nn {

struct ParameterShape {
  std::string name;
  Shape shape;
};

/// What Gpt::parameters() would list, in its order.
std::vector<ParameterShape> parameter_shapes(const GptConfig& config);
int64_t parameter_count(const GptConfig& config);

/// Of a forward and a backward pass, for MFU: 6 * N + 6 * layers * heads * head_dim * seq_len, where N counts
/// the weights in matrix products. What the causal mask hides, and recomputation, are not counted.
double flops_per_token(const GptConfig& config, int64_t seq_len);

/// As in Cost.
int64_t activation_bytes(const GptConfig& config, const Workload& workload);

}  // namespace wg::nn
