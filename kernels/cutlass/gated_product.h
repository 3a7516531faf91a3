// Products on Hopper with a gated activation, or its gradient, in the epilogue. cuBLASLt has none.
#pragma once

#include <widegrad/kernels/activation.h>

namespace wg::kernels::cuda {

/// The tensors are bf16 matrices, dense in memory, whose rows start on multiples of 16 bytes.
struct GatedProduct {
  Activation kind;
  bool backward;
  /// Forward, `hidden` = a @ b and `out` is its activation. b [k, 2n] is stored transposed.
  /// Backward, a @ b is the activation's gradient, and `out` gets that of `hidden`. b is [k, n].
  Tensor a, b, hidden, out;

  int64_t width() const { return hidden.size(1) / 2; }
};

/// Empty in a build without it.
std::string cutlass_version();

/// False on any other card, and in a build without CUTLASS.
bool has_gated_product(Device device);
void gated_product(const GatedProduct& product);

}  // namespace wg::kernels::cuda
