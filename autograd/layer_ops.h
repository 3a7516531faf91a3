// The fused differentiable ops that transformer layers are made of.
#pragma once

#include <widegrad/autograd/attention_ops.h>
#include <widegrad/autograd/variable.h>
#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/norm.h>

namespace wg {

using kernels::Activation;
using kernels::NormKind;

/// What becomes of a product's fp32 sums. Its operands, in both passes, are the same either way.
enum class Sums : uint8_t { rounded, unrounded };

/// x [..., in] @ weight [out, in] transposed, plus an optional bias [out]. Unrounded, the result is fp32.
Variable linear(const Variable& x, const Variable& weight, const Variable& bias = {},
                Sums sums = Sums::rounded);

namespace detail {
/// low [..., rank] @ b [columns, rank] transposed, for the columns of a product from `first_column` on.
struct LowRankTerm {
  Variable low, b;
  int64_t first_column = 0;
};

/// The product plus the terms, which are added in its own memory so that no second result of its size is
/// made. It has to come straight from an op whose backward function does not read it, and has no other use.
Variable add_terms(const Variable& product, const std::vector<LowRankTerm>& terms);
}  // namespace detail

Variable activate(Activation kind, const Variable& x);
/// The tanh form, as in GPT-2.
inline Variable gelu(const Variable& x) { return activate(Activation::gelu, x); }
/// silu(first half) * second half, of the last dimension.
inline Variable swiglu(const Variable& x) { return activate(Activation::swiglu, x); }

/// activate(kind, linear(x, weight, bias)), with the bias gradient made in the activation's backward pass.
/// Unrounded, only the activation's result is rounded.
Variable linear_activate(Activation kind, const Variable& x, const Variable& weight,
                         const Variable& bias = {}, Sums sums = Sums::rounded);

/// Rows of table [count, width] for int32 ids [...]. With `positions` [T, width] and ids [..., T], row t of
/// it is added at position t.
Variable embedding(const Variable& table, const Tensor& ids, const Variable& positions = {});

/// A gain or a bias may be left out, as `{}`.
Variable layer_norm(const Variable& x, const Variable& gain = {}, const Variable& bias = {},
                    float epsilon = 1e-5F);
Variable rms_norm(const Variable& x, const Variable& gain = {}, float epsilon = 1e-6F);

struct AddNormResult {
  Variable sum;         ///< x + branch
  Variable normalized;  ///< The norm of the sum.
};

/// A residual add and the norm after it, in one pass. Without a branch, `sum` is x. It has x's dtype, and so
/// has the norm unless `dtype` is given. `for_fp8`, the norm is written in 8 bits for a projection in fp8,
/// and in its dtype only if something else reads it.
AddNormResult add_norm(NormKind kind, const Variable& x, const Variable& branch, const Variable& gain,
                       const Variable& bias, float epsilon, std::optional<DType> dtype = {},
                       bool for_fp8 = false);

/// Zeroes each element with `probability` and scales the rest up. Dimension 0 is the batch: see RandomState.
Variable dropout(const Variable& x, float probability);

}  // namespace wg
