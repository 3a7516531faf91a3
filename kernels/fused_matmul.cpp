#include <algorithm>

#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/fused_matmul.h>

namespace wg::kernels {
namespace {

/// Whether these are the operands of a layer on a GPU, which are all that the epilogues take. `stored` is b
/// or its transpose, and `others` may be undefined.
[[maybe_unused]] bool suit_epilogues(const Tensor& a, const Tensor& b, const Tensor& stored,
                                     std::initializer_list<Tensor> others) {
  const auto like_a = [&](const Tensor& x) {
    return !x.defined() || (x.dtype() == a.dtype() && x.device() == a.device() && x.is_contiguous() &&
                            x.numel() > 0 && reinterpret_cast<uintptr_t>(x.bytes()) % 16 == 0);
  };
  return a.device().is_cuda() && !shapes_only() && b.size(0) % 8 == 0 && b.size(1) % 8 == 0 && like_a(a) &&
         like_a(stored) && std::ranges::all_of(others, like_a);
}

[[maybe_unused]] Tensor as_one_matrix(const Tensor& x) {
  return x.view(rows_shape(x.shape()).inserted(0, 1));
}

Shape checked_product(std::string_view op, const Tensor& a, const Tensor& b, const Tensor& bias) {
  check_floats(op, {a, b}, {bias});
  WG_REQUIRE(a.rank() >= 2 && b.rank() == 2 && a.size(-1) == b.size(0),
             "{}: needs [..., m, k] and [k, n], got {} and {}", op, a.shape(), b.shape());
  check_shape(op, "the bias", bias, {b.size(1)});
  return a.shape().with(-1, b.size(1));
}

}  // namespace

Tensor matmul_add(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& addend) {
  check_shape("matmul_add", "the addend", addend, checked_product("matmul_add", a, b, bias));
  if (!addend.defined()) return matmul(a, b, bias);
#if WG_WITH_CUDA
  if (suit_epilogues(a, b, b.t(), {bias, addend})) {
    const profile::Scope scope("gemm_add", a.device());
    Tensor sum = Tensor::empty_like(addend);
    cuda::gemm_add({as_one_matrix(sum), as_one_matrix(a), as_one_matrix(b.t()).t(), bias},
                   as_one_matrix(addend));
    return sum;
  }
#endif
  Tensor sum = clone(addend);
  matmul_into({sum, true}, a, b, bias);
  return sum;
}

ActivatedProduct matmul_activate(Activation kind, const Tensor& a, const Tensor& b, const Tensor& bias) {
  [[maybe_unused]] const Shape shape = checked_product("matmul_activate", a, b, bias);
#if WG_WITH_CUDA
  if (suit_epilogues(a, b, b.t(), {bias})) {
    const profile::Scope scope("gemm_activate", a.device());
    const Tensor product = Tensor::empty(shape, a.dtype(), a.device());
    const Tensor y = Tensor::empty(activated_shape(kind, shape), a.dtype(), a.device());
    cuda::gemm_activate(kind, as_one_matrix(y),
                        {as_one_matrix(product), as_one_matrix(a), as_one_matrix(b.t()).t(), bias});
    return {product, y};
  }
#endif
  const Tensor product = matmul(a, b, bias);
  return {product, activate(kind, product)};
}

Tensor matmul_activate_backward(Activation kind, const Sink& dbias, const Tensor& a, const Tensor& b,
                                const Tensor& x) {
  constexpr std::string_view op = "matmul_activate_backward";
  const Shape shape = checked_product(op, a, b, {});
  check_floats(op, {a, x}, {dbias.tensor});
  check_shape(op, "x", x, shape.with(-1, shape[-1] * (is_gated(kind) ? 2 : 1)));
  check_shape(op, "dbias", dbias.tensor, {x.size(-1)});
  Tensor dx = Tensor::empty_like(x);
#if WG_WITH_CUDA
  if (suit_epilogues(a, b, b, {x})) {
    const profile::Scope scope("gemm_activate_backward", a.device());
    cuda::gemm_activate_backward(kind, {as_one_matrix(dx), as_one_matrix(a), as_one_matrix(b)}, dbias,
                                 as_one_matrix(x));
    return dx;
  }
#endif
  if (is_gated(kind)) {
    activate_backward(kind, dx, dbias, matmul(a, b), x);
  } else {
    matmul_into(dx, a, b);
    activate_backward(kind, dx, dbias, dx, x);
  }
  return dx;
}

}  // namespace wg::kernels
