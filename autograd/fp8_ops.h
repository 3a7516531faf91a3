// linear() with its three products in fp8: weights and activations in e4m3, and output gradients in e5m2. The
// weight's gradient still adds into its sink, in the sink's dtype.
#pragma once

#include <mutex>
#include <optional>

#include <widegrad/autograd/group_ops.h>
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/kernels/fp8.h>

namespace wg {

/// What is known of a weight for as long as it stays the same, so that a step works it out once.
class Fp8Weight {
 public:
  struct Known {
    Tensor peak;
    kernels::Quantized forms;
  };

  /// For a product with so many rows. The forms take 2 bytes per element, and are undefined unless that many
  /// rows save as much by keeping 8 bits of their activations. A sharded weight keeps nothing.
  Known of(const Tensor& weight, int64_t rows);

  /// The other operands of its products take a pass to find their own peaks too.
  bool exact_peaks = false;

 private:
  std::mutex mutex_;
  Known known_;
  Tensor source_;
  std::optional<WriteWatch> watch_;
  uint64_t epoch_ = 0;  // of CUDA graphs
};

Variable fp8_linear(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept);

/// activate(kind, fp8_linear(...)), with the bias gradient made in the activation's backward pass.
Variable fp8_linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                             Fp8Weight& kept);

/// grouped_linear(), in which each group has scales of its own. `kept` has a place for each.
Variable fp8_grouped_linear(const Variable& x, const Variable& weight, const Groups& groups,
                            std::span<Fp8Weight> kept);

}  // namespace wg
