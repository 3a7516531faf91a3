#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/projection.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/core/lender.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/random.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/kernels/staged_sink.h>

namespace wg {

using detail::value_or_none;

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

Variable embedding(const Variable& table, const Tensor& ids, const Variable& positions) {
  detail::require_defined("embedding", {{"the table", table}});
  return record("embedding", kernels::embedding(table.value(), ids, value_or_none(positions)),
                {table, positions, ids}, [ids](const Tensor& dy, Sinks& grad) {
                  if (grad[0]) kernels::embedding_backward(grad[0], dy, ids);
                  if (grad[1]) kernels::sum_into(grad[1], dy);
                });
}

AddNormResult add_norm(NormKind kind, const Variable& x, const Variable& branch, const Variable& gain,
                       const Variable& bias, float epsilon, std::optional<DType> dtype, bool for_fp8) {
  const char* const op = kind == NormKind::layer ? "layer_norm" : "rms_norm";
  detail::require_defined(op, {{"x", x}});
  kernels::NormForward args = {
      kind,  epsilon, x.value(), value_or_none(branch), value_or_none(gain), value_or_none(bias),
      dtype, for_fp8};
  kernels::NormResult out = kernels::norm(args);
  args.x = out.input;
  args.branch = {};
  args.in_fp8 = false;
  const auto remake = [args] {
    for (const Tensor& weight : {args.gain, args.bias}) detail::before_op(weight);
    return kernels::norm(args).y;
  };
  const bool owed = for_fp8 && !detail::modes().anomaly;
  if (for_fp8) out.y = owed ? Tensor::empty(x.shape(), dtype.value_or(x.dtype()), x.device()) : remake();

  // Two nodes, one kernel each way: the norm's backward adds into the sum's gradient, which the add then
  // hands to both of its inputs without a copy.
  const Variable sum = branch.defined() ? detail::record_add(out.input, x, branch) : x;
  Variable y =
      record(op, out.y, {sum, gain, bias},
             [kind, input = out.input, stats = out.stats, gain = args.gain](const Tensor& dy, Sinks& grad) {
               kernels::norm_backward({kind, dy, input, gain, stats, grad[0], grad[1], grad[2],
                                       detail::BiasClaims::claim(grad)});
             });
  if (!for_fp8) return {sum, remakeable(y, remake)};
  detail::VariableAccess::state(y).codes = {out.codes, WriteWatch(out.y)};
  if (!owed) return {sum, y};
  std::vector<Tensor> read = {args.x, args.gain, args.bias};
  std::erase_if(read, [](const Tensor& each) { return !each.defined(); });
  const auto write = [remake, to = detail::Deferred::destination(out.y)] {
    kernels::copy_into(to, remake());
  };
  return {sum, detail::with_deferred(y, std::make_shared<detail::Deferred>(op, read, write))};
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
