// Products with the step that follows them. On a GPU that step may be in the product's epilogue, which saves
// a trip through memory. In each, a is [..., m, k] and b is one matrix [k, n].
#pragma once

#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/matmul.h>

namespace wg::kernels {

/// addend + a @ b + bias, rounded once to the addend's dtype. Without an addend it is matmul().
Tensor matmul_add(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& addend);

struct ActivatedProduct {
  Tensor product;    ///< a @ b + bias
  Tensor activated;  ///< Its activation.
};

/// matmul() and then activate().
ActivatedProduct matmul_activate(Activation kind, const Tensor& a, const Tensor& b, const Tensor& bias = {});

/// activate_backward() with a @ b for dy, into a new tensor like x. Each term of `dbias` is rounded once, in
/// dy or in the result, and their sum is not rounded at all.
Tensor matmul_activate_backward(Activation kind, const Sink& dbias, const Tensor& a, const Tensor& b,
                                const Tensor& x);

// These take one matrix of each, in one dtype. All are dense in memory and start on multiples of 16 bytes.
namespace cuda {
/// gemm(args), plus an addend that is laid out like the result.
void gemm_add(const Gemm& args, const Tensor& addend);
/// gemm(args), and y = its activation. b is stored transposed.
void gemm_activate(Activation kind, const Tensor& y, const Gemm& args);
/// The result is dx. b is stored by rows.
void gemm_activate_backward(Activation kind, const Gemm& args, const Sink& dbias, const Tensor& x);
}  // namespace cuda

}  // namespace wg::kernels
