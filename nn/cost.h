// What a training pass of any model takes, found by running it under ShapesOnly.
#pragma once

#include <widegrad/core/device.h>
#include <widegrad/core/dtype.h>

namespace wg::nn {

class ModelSpec;
struct LoraConfig;

/// One LanguageModel::loss() and its backward pass.
struct Workload {
  int64_t micro_batch = 1;
  int64_t seq_len = 1;
  DType dtype = DType::fp32;  ///< Of the parameters, and so of the activations.
  Device device;              ///< Only its kind matters, so the GPU need not exist.
  bool recompute = false;
  float dropout = 0;
  const LoraConfig* lora = nullptr;
  bool fp8 = false;
  bool recompute_activations = false;
};

struct Cost {
  /// The most memory held at once, by that or by a pass in evaluation mode, beyond parameters and their
  /// gradients. Of what kernels take for themselves it has only an estimate for attention on a GPU, which
  /// follows set_deterministic().
  int64_t activation_bytes = 0;
  /// Of matrix products and attention, without what a mask hides.
  double flops_per_token = 0;
  bool draws_random_numbers = false;
  int64_t kept_bytes = 0;  ///< The part of activation_bytes that outlasts a pass, such as weights in fp8.
};

Cost measure_cost(const ModelSpec& spec, const Workload& workload);

}  // namespace wg::nn
