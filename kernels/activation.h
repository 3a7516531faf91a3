// The activations of a transformer's MLP.
#pragma once

#include <optional>

#include <widegrad/kernels/backend.h>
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

/// Of the result, for an input of this shape.
Shape activated_shape(Activation kind, const Shape& shape);

/// The result is in `dtype`, or else in x's.
Tensor activate(Activation kind, const Tensor& x, std::optional<DType> dtype = {});

/// dx (+)= the gradient of activate(). `dbias`, if wanted, gets that gradient summed over rows before any
/// rounding, in the same pass: it is the gradient of a bias that was added to x.
void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy, const Tensor& x);

// Everything is contiguous, with rows flattened to one dimension, and each tensor has its own float dtype.
// dx is never empty. For gelu it may be dy itself.
WG_BACKENDS(void activate(Activation kind, const Tensor& y, const Tensor& x))
WG_BACKENDS(void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy,
                                   const Tensor& x))

}  // namespace wg::kernels
