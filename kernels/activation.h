// The activations of a transformer's MLP.
#pragma once

#include <optional>

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

enum class Activation {
  gelu,    ///< The tanh form, as in GPT-2. [..., n] to [..., n].
  swiglu,  ///< silu(first half) * second half. [..., 2n] to [..., n].
  geglu,   ///< The same with gelu.
};

constexpr bool is_gated(Activation kind) { return kind != Activation::gelu; }
constexpr const char* activation_name(Activation kind) {
  return kind == Activation::gelu ? "gelu" : kind == Activation::swiglu ? "swiglu" : "geglu";
}

/// The result is in `dtype`, or else in x's.
Tensor activate(Activation kind, const Tensor& x, std::optional<DType> dtype = {});

struct ActivatedProduct {
  Tensor product;    ///< a @ b + bias
  Tensor activated;  ///< Its activation.
};

/// matmul() and then activate(). A GELU is part of the product on Hopper, or where autotuning finds that
/// faster.
ActivatedProduct matmul_activate(Activation kind, const Tensor& a, const Tensor& b, const Tensor& bias = {});

/// dx (+)= the gradient of activate(). `dbias`, if wanted, gets that gradient summed over rows before any
/// rounding, in the same pass: it is the gradient of a bias that was added to x.
void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy, const Tensor& x);

/// A result, and for quantize() a few values that have its largest magnitude, if the kernel found them.
struct WithPeaks {
  Tensor value, peaks;
};

/// activate() and activate_backward() for x [rows, n], into new tensors.
WithPeaks activate_with_peaks(Activation kind, const Tensor& x);
WithPeaks activate_backward_with_peaks(Activation kind, const Sink& dbias, const Tensor& dy, const Tensor& x);

// Everything is contiguous, with rows flattened to one dimension, and each tensor has its own float dtype.
// dx is never empty. For gelu it may be dy itself. `peaks` is given only if dx overwrites, and a backend may
// leave it undefined.
WG_BACKENDS(void activate(Activation kind, const Tensor& y, const Tensor& x, Tensor* peaks = nullptr))
WG_BACKENDS(void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy,
                                   const Tensor& x, Tensor* peaks = nullptr))

namespace cuda {
/// gemm(args), and y = its GELU. There is one matrix and a bias, both results are contiguous and overwritten,
/// and their rows are multiples of 8.
void gemm_gelu(const Tensor& y, const Gemm& args);
}  // namespace cuda

}  // namespace wg::kernels
