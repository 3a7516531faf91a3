#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/core/lender.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/random.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/kernels/staged_sink.h>

namespace wg {
namespace {

Tensor value_or_none(const Variable& x) { return x.defined() ? x.value() : Tensor(); }

/// A single row gets the second dimension that matmul needs.
Tensor as_matrices(const Tensor& x) { return x.rank() == 1 ? x.unsqueeze(0) : x; }

Shape linear_shape(const Variable& x, const Variable& weight) {
  detail::require_defined("linear", {{"x", x}, {"the weight", weight}});
  WG_REQUIRE(x.rank() >= 1 && weight.rank() == 2 && x.size(-1) == weight.size(1),
             "linear: needs x [..., in] and weight [out, in], got {} and {}", x.shape(), weight.shape());
  return x.shape().with(-1, weight.size(0));
}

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

}  // namespace

Variable linear(const Variable& x, const Variable& weight, const Variable& bias, Sums sums) {
  const Shape shape = linear_shape(x, weight);
  const Tensor y = sums == Sums::unrounded
                       ? unrounded_product(x, weight, bias)
                       : kernels::matmul(as_matrices(x.value()), weight.value().t(), value_or_none(bias));
  Variable result =
      record("linear", y.view(shape), {x, weight, bias},
             [x = saved_input(x, weight), weight = weight.value()](const Tensor& dy, Sinks& grad) {
               linear_backward(dy, x, weight, grad);
               if (grad[2]) kernels::sum_into(grad[2], dy);
             });
  detail::as_projection(detail::with_bias(result, 2), x);
  // The gradient is an operand of the backward pass's products.
  if (const auto node = detail::VariableAccess::node(result); node && !node->of_parameters)
    node->grad_dtype = promote(x.dtype(), weight.dtype());
  return result;
}

Variable detail::add_terms(const Variable& product, const std::vector<LowRankTerm>& terms) {
  struct Factors {
    Tensor low, b;
    int64_t first_column;

    Tensor columns(const Tensor& y) const { return y.slice(1, first_column, first_column + b.size(0)); }
  };
  // A part counts its writes apart, so they are not taken for tampering with the product's result.
  const Tensor rows = product.value().carve(0, kernels::rows_shape(product.shape()));
  std::vector<Variable> inputs = {product};
  std::vector<Factors> factors;
  for (const auto& [low, b, first_column] : terms) {
    inputs.insert(inputs.end(), {low, b});
    const Factors& term =
        factors.emplace_back(Factors{kernels::dense_rows(low.value()), b.value(), first_column});
    kernels::matmul_into({term.columns(rows), true}, term.low, term.b.t());
  }
  return record("lora", product.value(), inputs,
                [factors = std::move(factors)](const Tensor& dy, Sinks& grad) {
                  grad.pass(0, dy);
                  for (size_t i = 0; i < factors.size(); ++i) {
                    const Tensor columns = factors[i].columns(kernels::dense_rows(dy));
                    const kernels::StagedSink dlow(grad[1 + 2 * i], factors[i].low.shape());
                    if (dlow.sink()) kernels::matmul_into(dlow.sink(), columns, factors[i].b);
                    dlow.commit();
                    if (grad[2 + 2 * i]) kernels::matmul_into(grad[2 + 2 * i], columns.t(), factors[i].low);
                  }
                });
}

Variable activate(Activation kind, const Variable& x) {
  const Variable y = record(activation_name(kind), kernels::activate(kind, x.value()), {x},
                            [kind, x = x.value()](const Tensor& dy, Sinks& grad) {
                              kernels::activate_backward(kind, grad[0], {}, dy, x);
                            });
  return remakeable(y, [kind, x = x.value()] { return kernels::activate(kind, x); });
}

Variable linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                         Sums sums) {
  const Shape shape = linear_shape(x, weight);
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

Variable embedding(const Variable& table, const Tensor& ids, const Variable& positions) {
  detail::require_defined("embedding", {{"the table", table}});
  return record("embedding", kernels::embedding(table.value(), ids, value_or_none(positions)),
                {table, positions, ids}, [ids](const Tensor& dy, Sinks& grad) {
                  if (grad[0]) kernels::embedding_backward(grad[0], dy, ids);
                  if (grad[1]) kernels::sum_into(grad[1], dy);
                });
}

AddNormResult add_norm(NormKind kind, const Variable& x, const Variable& branch, const Variable& gain,
                       const Variable& bias, float epsilon, std::optional<DType> dtype) {
  const char* const op = kind == NormKind::layer ? "layer_norm" : "rms_norm";
  detail::require_defined(op, {{"x", x}});
  kernels::NormForward args = {
      kind, epsilon, x.value(), value_or_none(branch), value_or_none(gain), value_or_none(bias), dtype};
  const kernels::NormResult out = kernels::norm(args);
  // Two nodes, one kernel each way: the norm's backward adds into the sum's gradient, which the add then
  // hands to both of its inputs without a copy. The norm is the sum's oldest reader and so completes that
  // gradient, whose sum over rows is the gradient of a bias in the branch.
  const Variable sum = branch.defined() ? detail::record_add(out.input, x, branch) : x;
  const Variable y = record(op, out.y, {sum, gain, bias},
                            [kind, added = branch.defined(), input = out.input, stats = out.stats,
                             gain = args.gain](const Tensor& dy, Sinks& grad) {
                              kernels::norm_backward({kind, dy, input, gain, stats, grad[0], grad[1], grad[2],
                                                      added ? detail::BiasClaims::claim(grad) : Sink()});
                            });
  args.x = out.input;
  args.branch = {};
  return {sum, remakeable(y, [args] {
            for (const Tensor& weight : {args.gain, args.bias}) detail::before_op(weight);
            return kernels::norm(args).y;
          })};
}

Variable layer_norm(const Variable& x, const Variable& gain, const Variable& bias, float epsilon) {
  return add_norm(NormKind::layer, x, {}, gain, bias, epsilon).normalized;
}

Variable rms_norm(const Variable& x, const Variable& gain, float epsilon) {
  return add_norm(NormKind::rms, x, {}, gain, {}, epsilon).normalized;
}

Variable dropout(const Variable& x, float probability) {
  if (probability == 0) return x;
  const RandomState& state = detail::modes().random;
  const int64_t row = x.rank() == 0 ? 1 : x.shape().without(0).numel();
  const kernels::DropoutMask mask{probability, detail::next_mask_key(), state.first_row * row, state.step,
                                  state.step_offset};
  const Tensor y = Tensor::empty_like(x.value());
  kernels::dropout_into(y, x.value(), mask);
  return record("dropout", y, {x},
                [mask](const Tensor& dy, Sinks& grad) { kernels::dropout_into(grad[0], dy, mask); });
}

}  // namespace wg
