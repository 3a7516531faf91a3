#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/projection.h>
#include <widegrad/core/graph.h>
#include <widegrad/core/lender.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/dispatch.h>

namespace wg {

using kernels::Fp8;

Fp8Weight::Known Fp8Weight::of(const Tensor& weight, int64_t rows) {
  // A transformer's block breaks even at 5 to 7 rows for each unit of its width.
  constexpr int64_t kRowsPerWidth = 8;
  if (const detail::Lender* lender = detail::Loan::of(weight).lender;
      lender != nullptr && lender->takes_back())
    return {kernels::find_peak(weight)};
  const std::lock_guard lock(mutex_);
  const uint64_t epoch = Graph::epoch();
  if (!watch_ || watch_->written() || epoch != epoch_ ||
      (!shapes_only() && source_.bytes() != weight.bytes())) {
    watch_.reset();
    known_ = {};
    known_.peak = kernels::find_peak(weight);
    source_ = weight;
    watch_.emplace(weight);
    epoch_ = epoch;
  }
  if (!known_.forms.plain.codes.defined() && rows >= kRowsPerWidth * std::min(weight.size(0), weight.size(1)))
    known_.forms = kernels::quantize(Fp8::e4m3, weight, {.transposed = true, .peak = known_.peak});
  return known_;
}

namespace {

using detail::value_or_none;

/// One x @ weight transposed, and what its backward pass needs.
class Fp8Product {
 public:
  /// Writes to out [rows, out], for x [rows, in] and the weight [out, in]. If the weight trains, x's
  /// transposed form is kept, or else its plain one.
  Fp8Product(const Tensor& out, const kernels::Quantized& x, const Tensor& weight, bool trains_weight,
             Fp8Weight& kept, const Tensor& bias = {}, const Tensor& addend = {});

  /// dy is [rows, out]. The sinks may be empty.
  void backward(const Sink& dx, const Sink& dweight, const Sink& dbias, const kernels::Fp8Source& dy) const;

 private:
  Tensor weight_;
  Fp8Weight::Known known_;
  kernels::Quantized x_;
  bool guesses_;
};

Fp8Product::Fp8Product(const Tensor& out, const kernels::Quantized& x, const Tensor& weight,
                       bool trains_weight, Fp8Weight& kept, const Tensor& bias, const Tensor& addend)
    : weight_(weight), known_(kept.of(weight, out.size(0))), guesses_(!kept.exact_peaks) {
  const kernels::Fp8Matrix& factor = known_.forms.plain;
  kernels::fp8_matmul_into(
      out, x.plain,
      factor.codes.defined() ? factor : kernels::quantize(Fp8::e4m3, weight, {.peak = known_.peak}).plain,
      bias, addend);
  if (trains_weight) x_ = x;
  if (x_.transposed.codes.defined()) x_.plain = {};
}

void Fp8Product::backward(const Sink& dx, const Sink& dweight, const Sink& dbias,
                          const kernels::Fp8Source& dy) const {
  if (!dx && !dweight && !dbias) return;
  const kernels::Quantized gradient =
      kernels::quantize(Fp8::e5m2, dy, {bool(dx), bool(dweight), {}, guesses_, dbias});
  if (dx) {
    const kernels::StagedSink rows(dx, {dy.x.size(0), weight_.size(1)});
    const kernels::Fp8Matrix& factor = known_.forms.transposed;
    kernels::fp8_matmul_into(
        rows.sink(), gradient.plain,
        factor.codes.defined()
            ? factor
            : kernels::quantize(Fp8::e4m3, weight_, {false, true, known_.peak}).transposed);
    rows.commit();
  }
  if (!dweight) return;
  // fp32 += e5m2 x e4m3
  kernels::fp8_matmul_into(dweight, gradient.transposed,
                           x_.plain.codes.defined() ? kernels::transposed(x_.plain) : x_.transposed);
}

kernels::Quantized as_operand(const kernels::Fp8Source& x, const Variable& weight, const Fp8Weight& kept) {
  return kernels::quantize(Fp8::e4m3, x,
                           {.transposed = needs_grad({weight}), .guess_peak = !kept.exact_peaks});
}

/// The rows of x, which a norm may have written in fp8 already.
kernels::Quantized rows_as_operand(const Variable& x, const detail::Projection& p) {
  const auto& codes = detail::VariableAccess::state(x).codes;
  if (codes && !codes->watch.written()) return {codes->matrix};
  return as_operand(kernels::dense_rows(x.value()), p.weight, *p.fp8);
}

/// The result is [rows, out], in the residual's dtype or else in that of a plain product with an x in
/// `dtype`.
std::pair<Fp8Product, Tensor> fp8_product(const kernels::Quantized& x, DType dtype,
                                          const detail::Projection& p, const Variable& residual = {}) {
  const Tensor y = Tensor::empty({x.plain.codes.size(0), p.weight.size(0)},
                                 residual.defined() ? residual.dtype() : promote(dtype, p.weight.dtype()),
                                 p.weight.device());
  return {Fp8Product(y, x, p.weight.value(), needs_grad({p.weight}), *p.fp8, value_or_none(p.bias),
                     kernels::dense_rows(value_or_none(residual))),
          y};
}

}  // namespace

Variable detail::fp8_project(const Variable& x, const Projection& projection, const Variable& residual) {
  const Shape shape = projected_shape("fp8_linear", x, projection.weight);
  const auto [product, y] = fp8_product(rows_as_operand(x, projection), x.dtype(), projection, residual);
  const Variable result =
      record("fp8_linear", y.view(shape), {stand_in(x), projection.weight, projection.bias},
             [product = product](const Tensor& dy, Sinks& grad) {
               product.backward(grad[0], grad[1], grad[2], kernels::dense_rows(dy));
             });
  return finish_projection(result, x, residual);
}

Variable fp8_linear(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept) {
  return detail::fp8_project(x, {weight, bias, &kept}, {});
}

Variable fp8_linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                             Fp8Weight& kept) {
  const Shape shape = detail::projected_shape("fp8_linear", x, weight);
  const detail::Projection projection = {weight, bias, &kept};
  const auto [product, hidden] = fp8_product(rows_as_operand(x, projection), x.dtype(), projection);
  const Variable result = record(
      "fp8_linear_activate", kernels::activate(kind, hidden.view(shape)), {detail::stand_in(x), weight, bias},
      [kind, hidden = hidden, product = product](const Tensor& dy, Sinks& grad) {
        const Tensor dhidden = Tensor::empty_like(hidden);
        kernels::activate_backward(kind, dhidden, grad[2], kernels::dense_rows(dy), hidden);
        product.backward(grad[0], grad[1], {}, dhidden);
      });
  return detail::as_projection(result, x);
}

Variable detail::fp8_mlp(Activation kind, const Variable& x, const Projection& up, const Projection& down,
                         const Variable& residual) {
  const Shape shape = projected_shape("fp8_linear", x, up.weight).with(-1, down.weight.size(0));
  const auto [first, hidden] = fp8_product(rows_as_operand(x, up), x.dtype(), up);
  const auto [second, y] =
      fp8_product(as_operand({hidden, kind}, down.weight, *down.fp8), hidden.dtype(), down, residual);
  auto backward = [kind, hidden = hidden, first = first, second = std::optional(second)](
                      const Tensor& dy, Sinks& grad) mutable {
    const bool goes_on = grad.wanted(0) || grad.wanted(1) || grad.wanted(2);
    const Tensor dactivated =
        goes_on ? Tensor::empty(activated_shape(kind, hidden.shape()), hidden.dtype(), hidden.device())
                : Tensor();
    second.value().backward(dactivated, grad[3], grad[4], kernels::dense_rows(dy));
    second.reset();
    if (goes_on) first.backward(grad[0], grad[1], grad[2], {hidden, kind, dactivated});
  };
  const Variable result =
      record("fp8_mlp", y.view(shape), {stand_in(x), up.weight, up.bias, down.weight, down.bias},
             std::move(backward));
  return finish_projection(result, x, residual);
}

Variable fp8_grouped_linear(const Variable& x, const Variable& weight, const Groups& groups,
                            std::span<Fp8Weight> kept) {
  const Tensor y = detail::grouped_result(x, weight, groups), rows = kernels::contiguous(x.value());
  WG_REQUIRE(std::ssize(kept) == groups.count(), "fp8_grouped_linear: needs a kept weight for each group");
  std::vector<std::optional<Fp8Product>> products(kept.size());
  for (int64_t group = 0; group < groups.count(); ++group) {
    if (groups.is_empty(group)) continue;
    products[group].emplace(groups.rows_of(y, group),
                            as_operand(groups.rows_of(rows, group), weight, kept[group]),
                            weight.value().select(0, group), needs_grad({weight}), kept[group]);
  }
  return record("fp8_grouped_linear", y, {x, weight}, [groups, products](const Tensor& dy, Sinks& grad) {
    for (int64_t group = 0; group < groups.count(); ++group) {
      const Sink dweight = grad[1] ? Sink(grad[1].tensor.select(0, group), grad[1].accumulate) : Sink();
      if (const std::optional<Fp8Product>& product = products[group]) {
        product->backward(groups.rows_of(grad[0], group), dweight, {}, groups.rows_of(dy, group));
      } else {
        kernels::write_nothing({dweight});
      }
    }
  });
}

}  // namespace wg
