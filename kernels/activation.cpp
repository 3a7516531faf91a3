#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/dispatch.h>

namespace wg::kernels {
namespace {

Shape activated_shape(Activation kind, const Shape& shape) {
  WG_REQUIRE(shape.rank() >= 1, "{}: needs at least one dimension", activation_name(kind));
  if (!is_gated(kind)) return shape;
  WG_REQUIRE(shape[-1] % 2 == 0, "{}: the last dimension must be even, got {}", activation_name(kind), shape);
  return shape.with(-1, shape[-1] / 2);
}

/// The operands of a linear layer on a GPU, which are what cuBLASLt's GELU epilogue takes.
[[maybe_unused]] bool suits_gelu_epilogue(const Tensor& a, const Tensor& b, const Tensor& bias) {
  const auto like_a = [&](const Tensor& x) {
    return x.defined() && x.dtype() == a.dtype() && x.device() == a.device();
  };
  return like_a(a) && like_a(b) && like_a(bias) && a.device().is_cuda() && is_float(a.dtype()) &&
         a.rank() >= 2 && b.rank() == 2 && a.size(-1) == b.size(0) && bias.shape() == Shape{b.size(1)} &&
         a.numel() > 0 && b.numel() > 0 && b.size(1) % 8 == 0 && a.is_contiguous() && b.t().is_contiguous() &&
         bias.is_contiguous();
}

Tensor activate_rows(Activation kind, const Tensor& x, Tensor* peaks, std::optional<DType> dtype = {}) {
  const Device device = check_floats(activation_name(kind), {x});
  Tensor y = Tensor::empty(activated_shape(kind, x.shape()),
                           require_float("activate", dtype.value_or(x.dtype())), device);
  if (y.numel() > 0) WG_ON_DEVICE(device, activate, kind, dense_rows(y), dense_rows(x), peaks);
  return y;
}

void activate_rows_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy,
                            const Tensor& x, Tensor* peaks) {
  const std::string_view op = activation_name(kind);
  const Device device = check_floats(op, {x, dy, dx.tensor}, {dbias.tensor});
  check_shape(op, "dy", dy, activated_shape(kind, x.shape()));
  check_shape(op, "dx", dx.tensor, x.shape());
  check_shape(op, "dbias", dbias.tensor, {x.size(-1)});
  if (x.numel() == 0) return write_nothing({dbias});
  const StagedSink staged_dx(dx, rows_shape(x.shape())), staged_dbias(dbias);
  WG_ON_DEVICE(device, activate_backward, kind, staged_dx.sink(), staged_dbias.sink(), dense_rows(dy),
               dense_rows(x), peaks);
  staged_dx.commit();
  staged_dbias.commit();
}

}  // namespace

Tensor activate(Activation kind, const Tensor& x, std::optional<DType> dtype) {
  return activate_rows(kind, x, nullptr, dtype);
}

WithPeaks activate_with_peaks(Activation kind, const Tensor& x) {
  WithPeaks result;
  result.value = activate_rows(kind, x, &result.peaks);
  return result;
}

ActivatedProduct matmul_activate(Activation kind, const Tensor& a, const Tensor& b, const Tensor& bias) {
#if WG_WITH_CUDA
  if (kind == Activation::gelu && !shapes_only() && suits_gelu_epilogue(a, b, bias)) {
    const profile::Scope scope("gemm_gelu", a.device());
    const Tensor product = Tensor::empty(a.shape().with(-1, b.size(1)), a.dtype(), a.device());
    const Tensor y = Tensor::empty_like(product);
    const auto matrix = [](const Tensor& x) { return x.view(rows_shape(x.shape()).inserted(0, 1)); };
    cuda::gemm_gelu(matrix(y), {matrix(product), matrix(a), matrix(b.t()).t(), bias});
    return {product, y};
  }
#endif
  const Tensor product = matmul(a, b, bias);
  return {product, activate(kind, product)};
}

void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy,
                       const Tensor& x) {
  activate_rows_backward(kind, dx, dbias, dy, x, nullptr);
}

WithPeaks activate_backward_with_peaks(Activation kind, const Sink& dbias, const Tensor& dy,
                                       const Tensor& x) {
  WithPeaks result = {Tensor::empty_like(x), {}};
  activate_rows_backward(kind, result.value, dbias, dy, x, &result.peaks);
  return result;
}

}  // namespace wg::kernels
