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
  /// x is [..., in] and the weight [out, in].
  Fp8Product(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept);

  /// [rows, out]. Call it once.
  Tensor take_result() { return std::move(result_); }
  /// dy is [rows, out], and `peaks` are as for quantize(). The sinks may be empty.
  void backward(const Sink& dx, const Sink& dweight, const Tensor& dy, const Tensor& peaks = {}) const;

 private:
  Tensor result_, weight_;
  kernels::Fp8Matrix x_transposed_, weight_transposed_;
};

Fp8Product::Fp8Product(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept) {
  detail::require_defined("fp8_linear", {{"x", x}, {"the weight", weight}});
  WG_REQUIRE(x.rank() >= 1 && weight.rank() == 2 && x.size(-1) == weight.size(1),
             "fp8_linear: needs x [..., in] and weight [out, in], got {} and {}", x.shape(), weight.shape());
  const Tensor rows = kernels::dense_rows(x.value());
  const auto& peaks = detail::VariableAccess::state(x).peaks;
  const kernels::Quantized input =
      kernels::quantize(Fp8::e4m3, rows,
                        {.transposed = needs_grad({weight}),
                         .peaks = peaks && !peaks->watch.written() ? peaks->values : Tensor()});
  weight_ = weight.value();
  kernels::Quantized factor = kept.forms(weight_);
  if (!factor.plain.codes.defined()) factor = kernels::quantize(Fp8::e4m3, weight_);
  result_ = Tensor::empty({rows.size(0), weight.size(0)}, promote(x.dtype(), weight.dtype()), x.device());
  kernels::fp8_matmul_into(result_, input.plain, factor.plain, bias.defined() ? bias.value() : Tensor());
  x_transposed_ = input.transposed;
  weight_transposed_ = factor.transposed;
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
  Fp8Product product(x, weight, bias, kept);
  const Tensor y = product.take_result();
  return record("fp8_linear", y.view(x.shape().with(-1, y.size(1))), {x, weight, bias},
                [product](const Tensor& dy, Sinks& grad) {
                  product.backward(grad[0], grad[1], kernels::dense_rows(dy));
                  if (grad[2]) kernels::sum_into(grad[2], dy);
                });
}

Variable fp8_linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                             Fp8Weight& kept) {
  Fp8Product product(x, weight, bias, kept);
  const Tensor hidden = product.take_result();
  const auto [y, peaks] = kernels::activate_with_peaks(kind, hidden);
  Variable result = record("fp8_linear_activate", y.view(x.shape().with(-1, y.size(1))), {x, weight, bias},
                           [kind, hidden, product](const Tensor& dy, Sinks& grad) {
                             const kernels::WithPeaks dhidden = kernels::activate_backward_with_peaks(
                                 kind, grad[2], kernels::dense_rows(dy), hidden);
                             product.backward(grad[0], grad[1], dhidden.value, dhidden.peaks);
                           });
  detail::VariableAccess::state(result).peaks = {peaks, WriteWatch(y)};
  return result;
}

}  // namespace wg
