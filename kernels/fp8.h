// Products of matrices in fp8, each with one scale that comes from its own largest magnitude.
#pragma once

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/fp8_format.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// Tensor cores take rows of codes in multiples of this.
inline constexpr int64_t kFp8Multiple = 16;

/// The values scale * fp8_decode(format, codes).
struct Fp8Matrix {
  Fp8 format = Fp8::e4m3;
  Tensor codes;  ///< Contiguous uint8, with each row padded with zeros to a multiple of kFp8Multiple.
  Tensor scale;  ///< An fp32 scalar. It is NaN if any value was not finite.
};

/// A product sums along rows in both operands, so a matrix that takes part in two needs both forms.
struct Quantized {
  Fp8Matrix plain, transposed;
};

struct QuantizeOptions {
  bool plain = true, transposed = false;  ///< The forms to make.
  /// Saves a pass over x: a few values whose largest magnitude is x's, from the kernel that made it.
  Tensor peaks = {};
};

/// x is [rows, columns].
Quantized quantize(Fp8 format, const Tensor& x, const QuantizeOptions& options = {});

/// The codes' values without the scale, in bf16, which holds them exactly.
Tensor decode(const Fp8Matrix& x);

/// out (+)= a @ b transposed + bias, for a [m, k], b [n, k] and an optional bias [n]. At most one is e5m2.
void fp8_matmul_into(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias = {});

/// Whether products in fp8 are faster there, or as on the CPU, are meant for study. On other GPUs
/// fp8_matmul_into() widens its operands.
bool has_fp8(Device device);

// Everything is contiguous. `peak` is a scalar that gets x's largest magnitude, or a NaN. Either form's codes
// may be undefined, and the two share their scale.
WG_BACKENDS(void find_peak(const Tensor& peak, const Tensor& x))
WG_BACKENDS(void quantize(const Quantized& out, const Tensor& x, const Tensor& peak))
WG_BACKENDS(void decode(const Tensor& out, const Fp8Matrix& x))

namespace cuda {
/// False if cuBLASLt cannot take the product, in which case nothing is written.
bool gemm_fp8(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias);
}  // namespace cuda

}  // namespace wg::kernels
