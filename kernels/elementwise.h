// The built-in elementwise functions and their derivatives. Operands broadcast as in map.h.
#pragma once

#include <widegrad/kernels/sink.h>

namespace wg::kernels {

enum class Unary { exp, log, sqrt, rsqrt, tanh, sigmoid, relu, silu, abs, sin, cos, log_sigmoid, softplus };
enum class Binary { add, subtract, multiply, divide, maximum, minimum, power };

Tensor unary(Unary op, const Tensor& x);
/// dx (+)= dy * op'(x)
void unary_backward(Unary op, const Sink& dx, const Tensor& dy, const Tensor& x);

/// Also overwrites int32 with the exact sum, difference, product, maximum or minimum of two int32 tensors,
/// and a mask with the product, maximum or minimum of two masks.
void binary_into(const Sink& out, Binary op, const Tensor& a, const Tensor& b);
Tensor binary(Binary op, const Tensor& a, const Tensor& b);
/// Either sink may be empty.
void binary_backward(Binary op, const Sink& da, const Sink& db, const Tensor& dy, const Tensor& a,
                     const Tensor& b);

/// out (+)= scale * x + shift. Also overwrites int32 from int32, exactly, if both numbers are whole.
void affine_into(const Sink& out, const Tensor& x, float scale, float shift = 0);

/// min(max(x, low), high), which is NaN if any of the three is.
Tensor clamp(const Tensor& x, float low, float high);
/// dx (+)= dy where low <= x <= high
void clamp_backward(const Sink& dx, const Tensor& dy, const Tensor& x, float low, float high);

/// out (+)= a where the uint8 `mask` is not 0, and b elsewhere
void where_into(const Sink& out, const Tensor& mask, const Tensor& a, const Tensor& b);

/// How many elements are NaN or infinite. Waits for the device.
int64_t count_non_finite(const Tensor& x);

}  // namespace wg::kernels
