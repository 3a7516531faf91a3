// linear() with its three products in fp8: weights and activations in e4m3, and output gradients in e5m2. The
// weight's gradient still adds into its sink, in the sink's dtype.
#pragma once

#include <mutex>
#include <optional>

#include <widegrad/autograd/group_ops.h>
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/kernels/fp8.h>

namespace wg {

/// Keeps a weight's fp8 forms for as long as the weight stays the same, so that a step makes them once.
class Fp8Weight {
 public:
  /// Undefined forms for a sharded weight, of which no copy may stay.
  kernels::Quantized forms(const Tensor& weight);

 private:
  std::mutex mutex_;
  kernels::Quantized forms_;
  Tensor source_;
  std::optional<WriteWatch> watch_;
  uint64_t epoch_ = 0;  // of CUDA graphs
};

Variable fp8_linear(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept);

/// activate(kind, fp8_linear(...)), in which the activation finds the peaks that the products around it need.
Variable fp8_linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                             Fp8Weight& kept);

/// grouped_linear(), in which each group has scales of its own. `kept` has a place for each.
Variable fp8_grouped_linear(const Variable& x, const Variable& weight, const Groups& groups,
                            std::span<Fp8Weight> kept);

}  // namespace wg
