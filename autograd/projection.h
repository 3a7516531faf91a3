// Projections as a block runs them: with the residual add after them, and an MLP's two as one op. Internal.
#pragma once

#include <widegrad/autograd/layer_ops.h>

namespace wg {

class Fp8Weight;

namespace detail {

/// linear() with these, or with `fp8` fp8_linear().
struct Projection {
  Variable weight, bias;
  Fp8Weight* fp8 = nullptr;
};

/// The projection of x, plus any residual, which the product adds before it rounds.
Variable project(const Variable& x, const Projection& projection, const Variable& residual = {});

/// project(activate(kind, project(x, up)), down, residual). As one op, its products can take in the
/// activation and its gradient. Both projections are in fp8, or neither is.
Variable mlp(Activation kind, const Variable& x, const Projection& up, const Projection& down,
             const Variable& residual = {});

// The rest is for the files that define projections.

inline Tensor value_or_none(const Variable& x) { return x.defined() ? x.value() : Tensor(); }

/// Of the result.
Shape projected_shape(const char* op, const Variable& x, const Variable& weight);

/// `product` is the result of a projection of x, whose value has any residual in it already. In the graph it
/// stays the product alone, and the sum is an addition after it.
Variable finish_projection(Variable product, const Variable& x, const Variable& residual);

Variable fp8_project(const Variable& x, const Projection& projection, const Variable& residual);
Variable fp8_mlp(Activation kind, const Variable& x, const Projection& up, const Projection& down,
                 const Variable& residual);

}  // namespace detail
}  // namespace wg
