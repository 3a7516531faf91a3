#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/core/graph.h>
#include <widegrad/core/lender.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/reduce.h>

namespace wg {

using kernels::Fp8;

kernels::Quantized Fp8Weight::forms(const Tensor& weight) {
  if (const detail::Lender* lender = detail::Loan::of(weight).lender;
      lender != nullptr && lender->takes_back())
    return {};
  const std::lock_guard lock(mutex_);
  const uint64_t epoch = Graph::epoch();
  const bool same =
      watch_ && !watch_->written() && epoch == epoch_ && (shapes_only() || source_.bytes() == weight.bytes());
  if (same) return forms_;
  watch_.reset();
  forms_ = {};
  forms_ = kernels::quantize(Fp8::e4m3, weight, {.transposed = true});
  source_ = weight;
  watch_.emplace(weight);
  epoch_ = epoch;
  return forms_;
}

namespace {

/// One x @ weight transposed, and what its backward pass needs.
class Fp8Product {
 public:
  /// Writes to out [rows, out], for x [rows, in] and the weight [out, in]. `peaks` are as for quantize().
  Fp8Product(const Tensor& out, const Tensor& x, const Tensor& weight, bool trains_weight, Fp8Weight& kept,
             const Tensor& bias = {}, const Tensor& peaks = {});

  /// dy is [rows, out]. The sinks may be empty.
  void backward(const Sink& dx, const Sink& dweight, const Tensor& dy, const Tensor& peaks = {}) const;

 private:
  Tensor weight_;
  kernels::Fp8Matrix x_transposed_, weight_transposed_;
};

Fp8Product::Fp8Product(const Tensor& out, const Tensor& x, const Tensor& weight, bool trains_weight,
                       Fp8Weight& kept, const Tensor& bias, const Tensor& peaks)
    : weight_(weight) {
  const kernels::Quantized input =
      kernels::quantize(Fp8::e4m3, x, {.transposed = trains_weight, .peaks = peaks});
  kernels::Quantized factor = kept.forms(weight);
  if (!factor.plain.codes.defined()) factor = kernels::quantize(Fp8::e4m3, weight);
  kernels::fp8_matmul_into(out, input.plain, factor.plain, bias);
  x_transposed_ = input.transposed;
  weight_transposed_ = factor.transposed;
}

/// For x [..., in]. The result is [rows, out].
std::pair<Fp8Product, Tensor> fp8_product(const Variable& x, const Variable& weight, const Variable& bias,
                                          Fp8Weight& kept) {
  detail::require_defined("fp8_linear", {{"x", x}, {"the weight", weight}});
  WG_REQUIRE(x.rank() >= 1 && weight.rank() == 2 && x.size(-1) == weight.size(1),
             "fp8_linear: needs x [..., in] and weight [out, in], got {} and {}", x.shape(), weight.shape());
  const Tensor rows = kernels::dense_rows(x.value());
  const Tensor y =
      Tensor::empty({rows.size(0), weight.size(0)}, promote(x.dtype(), weight.dtype()), x.device());
  const auto& peaks = detail::VariableAccess::state(x).peaks;
  return {Fp8Product(y, rows, weight.value(), needs_grad({weight}), kept,
                     bias.defined() ? bias.value() : Tensor(),
                     peaks && !peaks->watch.written() ? peaks->values : Tensor()),
          y};
}

void Fp8Product::backward(const Sink& dx, const Sink& dweight, const Tensor& dy, const Tensor& peaks) const {
  if (!dx && !dweight) return;
  const kernels::Quantized gradient = kernels::quantize(Fp8::e5m2, dy, {bool(dx), bool(dweight), peaks});
  if (dx) {
    const kernels::StagedSink rows(dx, {dy.size(0), weight_.size(1)});
    kernels::fp8_matmul_into(rows.sink(), gradient.plain,
                             weight_transposed_.codes.defined()
                                 ? weight_transposed_
                                 : kernels::quantize(Fp8::e4m3, weight_, {false, true}).transposed);
    rows.commit();
  }
  if (dweight) kernels::fp8_matmul_into(dweight, gradient.transposed, x_transposed_);  // fp32 += e5m2 x e4m3
}

}  // namespace

Variable fp8_linear(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept) {
  const auto [product, y] = fp8_product(x, weight, bias, kept);
  const Variable result = record("fp8_linear", y.view(x.shape().with(-1, y.size(1))), {x, weight, bias},
                                 [product = product](const Tensor& dy, Sinks& grad) {
                                   product.backward(grad[0], grad[1], kernels::dense_rows(dy));
                                   if (grad[2]) kernels::sum_into(grad[2], dy);
                                 });
  return detail::as_projection(result, x);
}

Variable fp8_linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                             Fp8Weight& kept) {
  const auto [product, hidden] = fp8_product(x, weight, bias, kept);
  const auto [y, peaks] = kernels::activate_with_peaks(kind, hidden);
  const Variable result =
      record("fp8_linear_activate", y.view(x.shape().with(-1, y.size(1))), {x, weight, bias},
             [kind, hidden = hidden, product = product](const Tensor& dy, Sinks& grad) {
               const kernels::WithPeaks dhidden =
                   kernels::activate_backward_with_peaks(kind, grad[2], kernels::dense_rows(dy), hidden);
               product.backward(grad[0], grad[1], dhidden.value, dhidden.peaks);
             });
  detail::VariableAccess::state(result).peaks = {peaks, WriteWatch(y)};
  return detail::as_projection(result, x);
}

Variable fp8_grouped_linear(const Variable& x, const Variable& weight, const Groups& groups,
                            std::span<Fp8Weight> kept) {
  const Tensor y = detail::grouped_result(x, weight, groups), rows = kernels::contiguous(x.value());
  WG_REQUIRE(std::ssize(kept) == groups.count(), "fp8_grouped_linear: needs a kept weight for each group");
  std::vector<std::optional<Fp8Product>> products(kept.size());
  for (int64_t group = 0; group < groups.count(); ++group) {
    if (groups.is_empty(group)) continue;
    products[group].emplace(groups.rows_of(y, group), groups.rows_of(rows, group),
                            weight.value().select(0, group), needs_grad({weight}), kept[group]);
  }
  return record("fp8_grouped_linear", y, {x, weight}, [groups, products](const Tensor& dy, Sinks& grad) {
    for (int64_t group = 0; group < groups.count(); ++group) {
      const Sink dweight = grad[1] ? Sink(grad[1].tensor.select(0, group), grad[1].accumulate) : Sink();
      if (const std::optional<Fp8Product>& product = products[group]) {
        product->backward(groups.rows_of(grad[0], group), dweight, groups.rows_of(dy, group));
      } else {
        kernels::write_nothing({dweight});
      }
    }
  });
}

}  // namespace wg
