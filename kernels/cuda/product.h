// A matrix product with the extras that only the CUDA backend uses, and the ways to compute one.
#pragma once

#include <string>

#include <widegrad/kernels/fp8.h>
#include <widegrad/kernels/matmul.h>

namespace wg::kernels::cuda {

/// out (+)= alpha * a @ b + bias
struct Product : Gemm {
  float alpha = 1;
  /// If defined it gets the product, and `out` gets the product's GELU. It is laid out like `out`, which is
  /// contiguous with rows that are multiples of 8. Needs a bias.
  Tensor before_gelu;
  /// If their scales are defined, a and b are views of these codes, and b is stored transposed.
  Fp8Matrix fp8_a, fp8_b;

  bool is_fp8() const { return fp8_a.scale.defined(); }
};

/// With the best plan there is. Takes no GELU and no fp8.
void multiply(const Product& product);

/// Without cuBLASLt or tensor cores, for what cuBLASLt refuses or gets wrong. Takes no bias.
void multiply_plainly(const Product& product);

/// `product`, with random operands in the same layouts if its own could not show a fault: those of a masked
/// batch are zero, and those of an overflowed step not finite. Waits for the device.
Product with_telling_operands(Product product);

/// Compares a sample of a finished product with fp64 arithmetic, given that it was added `times` times to
/// zero. Returns what differs, or nothing. Waits for the device.
std::string product_mismatch(const Product& product, int times);

}  // namespace wg::kernels::cuda
