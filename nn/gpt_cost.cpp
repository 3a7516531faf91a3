#include <algorithm>

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/gpt_cost.h>

namespace wg::nn {
namespace {

Cost gpt_cost(GptConfig config, const Workload& workload) {
  config.context_length = std::max(config.context_length, workload.seq_len);
  return measure_cost(config, workload);
}

}  // namespace

std::vector<ParameterShape> parameter_shapes(const GptConfig& config) {
  std::vector<ParameterShape> shapes;
  for (const auto& [name, variable] : ModelSpec(config).outline()->parameters())
    shapes.push_back({name, variable.shape()});
  return shapes;
}

int64_t parameter_count(const GptConfig& config) { return ModelSpec(config).outline()->parameter_count(); }

double flops_per_token(const GptConfig& config, int64_t seq_len) {
  return gpt_cost(config, {.seq_len = seq_len}).flops_per_token;
}

int64_t activation_bytes(const GptConfig& config, const Workload& workload) {
  return gpt_cost(config, workload).activation_bytes;
}

}  // namespace wg::nn
