// Products of matrices in fp8, each with one scale under which none of its values overflows.
#pragma once

#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/fp8_format.h>

namespace wg::kernels {

/// Tensor cores take rows of codes in multiples of this.
inline constexpr int64_t kFp8Multiple = 16;

/// The values scale * fp8_decode(format, codes).
struct Fp8Matrix {
  Fp8 format = Fp8::e4m3;
  Tensor codes;  ///< Contiguous uint8, with each row padded with zeros to a multiple of kFp8Multiple.
  Tensor scale;  ///< An fp32 scalar. If any value was not finite, this or that value's code is NaN.
};

/// A product sums along rows in both operands, so a matrix that takes part in two needs both forms.
struct Quantized {
  Fp8Matrix plain, transposed;
};

/// A matrix to convert: x, its activation, or with `dy` the gradient of that activation's input. The last two
/// are not rounded on the way, and on a GPU they are never in memory.
struct Fp8Source {
  Fp8Source(Tensor matrix, std::optional<Activation> kind = {}, Tensor gradient = {})
      : x(std::move(matrix)), activation(kind), dy(std::move(gradient)) {}

  Shape shape() const {
    return activation && !dy.defined() ? activated_shape(*activation, x.shape()) : x.shape();
  }

  Tensor x;
  std::optional<Activation> activation;
  Tensor dy;
};

struct QuantizeOptions {
  bool plain = true, transposed = false;  ///< The forms to make.
  /// The magnitude that becomes the format's largest, as an fp32 scalar. By default it is the matrix's own
  /// largest, which takes a pass to find.
  Tensor peak = {};
  /// Spares that pass for a matrix of many rows. The peak is then that of every 16th row, times 2 for e4m3
  /// and 64 for e5m2. If a value exceeds that, the matrix is converted again with its true peak.
  bool guess_peak = false;
  Sink sums = {};  ///< Optional [columns]: the values summed over rows, before any rounding.
};

Quantized quantize(Fp8 format, const Fp8Source& source, const QuantizeOptions& options = {});

/// The largest magnitude in a matrix as an fp32 scalar, or a NaN.
Tensor find_peak(const Tensor& x);

/// The transposed form from the plain one. Columns of padding become rows.
Fp8Matrix transposed(const Fp8Matrix& x);

/// The codes' values without the scale, in bf16, which holds them exactly.
Tensor decode(const Fp8Matrix& x);

/// out (+)= a @ b transposed + bias + addend, for a [m, k], b [n, k], an optional bias [n] and an optional
/// addend [m, n]. At most one of a and b is e5m2.
void fp8_matmul_into(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias = {},
                     const Tensor& addend = {});

/// Whether products in fp8 are faster there, or as on the CPU, are meant for study. On other GPUs
/// fp8_matmul_into() widens its operands.
bool has_fp8(Device device);

/// The scale is for value * headroom. With `excess`, a scalar that holds 0, it is for the true peak if that
/// is larger.
struct Fp8Peak {
  Tensor value;
  float headroom = 1;
  Tensor excess = {};
};

// Everything is contiguous. Either form's codes may be undefined, and the two share their scale. A source has
// an activation only on a GPU, in aligned bf16 rows, and then goes to e5m2 if it has dy and else to e4m3.
// A gated one has no sums.
WG_BACKENDS(void raise_to_peak(const Tensor& peak, const Fp8Source& source, int64_t row_step))
WG_BACKENDS(void quantize(const Quantized& out, const Fp8Source& source, const Fp8Peak& peak,
                          const Sink& sums))
WG_BACKENDS(void transpose_codes(const Tensor& out, const Tensor& codes))
WG_BACKENDS(void decode(const Tensor& out, const Fp8Matrix& x))

namespace cuda {
/// False if cuBLASLt cannot take the product, in which case nothing is written. An addend has the dtype of
/// `out`, which is then overwritten.
bool gemm_fp8(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias,
              const Tensor& addend);
}  // namespace cuda

}  // namespace wg::kernels
