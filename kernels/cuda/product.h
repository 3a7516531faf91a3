// A matrix product with the extras that only the CUDA backend uses, and the ways to compute one.
#pragma once

#include <string>

#include <widegrad/kernels/fp8.h>
#include <widegrad/kernels/matmul.h>

namespace wg::kernels::cuda {

enum class Epilogue : uint8_t {
  none,
  gelu,           ///< `before_gelu` gets the product, and `out` its GELU. Needs a bias.
  gelu_backward,  ///< `out` gets the product times GELU's slope at `before_gelu`. Takes no bias.
};

/// out (+)= alpha * a @ b + bias + addend, and then the epilogue.
struct Product : Gemm {
  float alpha = 1;
  Epilogue epilogue = Epilogue::none;
  /// Either may be undefined. They are laid out like `out`, which then is contiguous, is overwritten, and has
  /// rows that are multiples of 8.
  Tensor before_gelu, addend;
  /// If their scales are defined, a and b are views of these codes, and b is stored transposed.
  Fp8Matrix fp8_a, fp8_b;

  bool is_fp8() const { return fp8_a.scale.defined(); }
};

/// Whether cuBLASLt has an algorithm for it that has not failed. The first call tunes and checks them.
bool has_plan(const Product& product);

/// With the best plan there is. One with an epilogue, an addend or fp8 needs has_plan().
void multiply(const Product& product);

/// Without cuBLASLt or tensor cores, for what cuBLASLt refuses or gets wrong. Takes no bias.
void multiply_plainly(const Product& product);

/// `product`, with random operands in the same layouts if its own could not show a fault: those of a masked
/// batch are zero, those of an overflowed step are not finite, and an addend may drown a small product. Waits
/// for the device.
Product with_telling_operands(Product product);

/// Compares a sample of a finished product with fp64 arithmetic, given that it was added `times` times to
/// zero. Returns what differs, or nothing. Waits for the device.
std::string product_mismatch(const Product& product, int times);

}  // namespace wg::kernels::cuda
