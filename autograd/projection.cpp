#include <utility>

#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/projection.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/fused_matmul.h>
#include <widegrad/kernels/reduce.h>

namespace wg {
namespace {

using detail::value_or_none;

/// A single row gets the second dimension that matmul needs.
Tensor as_matrices(const Tensor& x) { return x.defined() && x.rank() == 1 ? x.unsqueeze(0) : x; }

/// Only the weight's gradient reads x, so a frozen weight does not keep it.
SavedInput saved_input(const Variable& x, const Variable& weight) {
  return weight.requires_grad() ? SavedInput(x) : SavedInput();
}

/// The gradients of inputs 0 and 1, which are x and the weight.
void linear_backward(const Tensor& dy, const SavedInput& x, const Tensor& weight, Sinks& grad) {
  if (grad[0])
    kernels::matmul_into({as_matrices(grad[0].tensor), grad[0].accumulate}, as_matrices(dy), weight);
  // fp32 += bf16 x bf16
  if (grad[1]) kernels::matmul_into(grad[1], as_matrices(dy).t(), as_matrices(x.value()));
}

Tensor rounded_product(const Tensor& x, const detail::Projection& p, const Variable& residual) {
  return kernels::matmul_add(as_matrices(x), p.weight.value().t(), value_or_none(p.bias),
                             as_matrices(value_or_none(residual)));
}

Tensor unrounded_product(const Variable& x, const Variable& weight, const Variable& bias) {
  const Tensor rows = as_matrices(x.value());
  Tensor y = Tensor::empty(rows.shape().with(-1, weight.size(0)), DType::fp32, x.device());
  kernels::matmul_into(y, rows, weight.value().t(), value_or_none(bias));
  return y;
}

/// The backward pass gets a rounded product, which takes half the memory.
kernels::ActivatedProduct activate_unrounded(Activation kind, const Tensor& product, DType dtype) {
  return {kernels::cast(product, dtype), kernels::activate(kind, product, dtype)};
}

Variable record_linear(const Variable& x, const detail::Projection& p, const Variable& residual, Sums sums) {
  const Shape shape = detail::projected_shape("linear", x, p.weight);
  const Tensor y = sums == Sums::unrounded ? unrounded_product(x, p.weight, p.bias)
                                           : rounded_product(x.value(), p, residual);
  const Variable result =
      record("linear", y.view(shape), {x, p.weight, p.bias},
             [x = saved_input(x, p.weight), weight = p.weight.value()](const Tensor& dy, Sinks& grad) {
               linear_backward(dy, x, weight, grad);
               if (grad[2]) kernels::sum_into(grad[2], dy);
             });
  Variable sum = detail::finish_projection(detail::with_bias(result, 2), x, residual);
  // The gradient is an operand of the backward pass's products.
  if (const auto node = detail::VariableAccess::node(result); node && !node->of_parameters)
    node->grad_dtype = promote(x.dtype(), p.weight.dtype());
  return sum;
}

}  // namespace

Shape detail::projected_shape(const char* op, const Variable& x, const Variable& weight) {
  require_defined(op, {{"x", x}, {"the weight", weight}});
  WG_REQUIRE(x.rank() >= 1 && weight.rank() == 2 && x.size(-1) == weight.size(1),
             "{}: needs x [..., in] and weight [out, in], got {} and {}", op, x.shape(), weight.shape());
  return x.shape().with(-1, weight.size(0));
}

Variable detail::finish_projection(Variable product, const Variable& x, const Variable& residual) {
  product = as_projection(std::move(product), x);
  return residual.defined() ? record_add(product.value(), residual, product) : product;
}

Variable linear(const Variable& x, const Variable& weight, const Variable& bias, Sums sums) {
  return record_linear(x, {weight, bias}, {}, sums);
}

Variable detail::project(const Variable& x, const Projection& projection, const Variable& residual) {
  return projection.fp8 != nullptr ? fp8_project(x, projection, residual)
                                   : record_linear(x, projection, residual, Sums::rounded);
}

Variable linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                         Sums sums) {
  const Shape shape = detail::projected_shape("linear", x, weight);
  const auto [product, y] =
      sums == Sums::unrounded
          ? activate_unrounded(kind, unrounded_product(x, weight, bias), promote(x.dtype(), weight.dtype()))
          : kernels::matmul_activate(kind, as_matrices(x.value()), weight.value().t(), value_or_none(bias));
  const Tensor hidden = product.view(shape);
  const Variable result = record(
      "linear_activate", y.view(shape.with(-1, y.size(-1))), {x, weight, bias},
      [kind, hidden, x = saved_input(x, weight), weight = weight.value()](const Tensor& dy, Sinks& grad) {
        const Tensor dhidden = Tensor::empty_like(hidden);
        kernels::activate_backward(kind, dhidden, grad[2], dy, hidden);
        linear_backward(dhidden, x, weight, grad);
      });
  // From the rounded product, it would not be made again as it was.
  if (sums == Sums::unrounded) return detail::as_projection(result, x);
  return remakeable(detail::as_projection(result, x),
                    [kind, hidden] { return kernels::activate(kind, hidden); });
}

Variable detail::mlp(Activation kind, const Variable& x, const Projection& up, const Projection& down,
                     const Variable& residual) {
  if (up.fp8 != nullptr) return fp8_mlp(kind, x, up, down, residual);
  const Shape shape = projected_shape("linear", x, up.weight).with(-1, down.weight.size(0));
  const auto [product, activated] =
      kernels::matmul_activate(kind, as_matrices(x.value()), up.weight.value().t(), value_or_none(up.bias));
  const Tensor y = rounded_product(activated, down, residual);
  const bool keeps = down.weight.requires_grad() && !modes().recompute_activations;
  // Each large tensor is freed after its last use.
  auto backward = [kind, hidden = product, kept = keeps ? activated : Tensor(), x = saved_input(x, up.weight),
                   up_weight = up.weight.value(),
                   down_weight = down.weight.value()](const Tensor& dy, Sinks& grad) mutable {
    if (grad[4]) kernels::sum_into(grad[4], dy);
    if (grad[3])
      kernels::matmul_into(grad[3], as_matrices(dy).t(),
                           kept.defined() ? kept : kernels::activate(kind, hidden));
    kept = {};
    if (!grad.wanted(0) && !grad.wanted(1) && !grad.wanted(2)) return;
    const Tensor dhidden =
        kernels::matmul_activate_backward(kind, grad[2], as_matrices(dy), down_weight, hidden);
    hidden = {};
    linear_backward(dhidden, x, up_weight, grad);
  };
  const Variable result =
      record("mlp", y.view(shape), {x, up.weight, up.bias, down.weight, down.bias}, std::move(backward));
  return finish_projection(with_bias(result, 4), x, residual);
}

}  // namespace wg
