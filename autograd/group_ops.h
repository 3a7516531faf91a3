// The ops of a mixture of experts: from tokens to the rows of their groups, through a product, and back.
#pragma once

#include <widegrad/autograd/variable.h>
#include <widegrad/kernels/groups.h>

namespace wg {

using kernels::Groups;

/// x [..., n] as [groups.rows(), n], with a copy of a token for each of its choices.
Variable spread(const Variable& x, const Groups& groups);

/// Each group's rows of x [rows, in] @ its matrix of weight [groups, out, in], transposed. The matrix of a
/// group with no rows gets a gradient of zeros.
Variable grouped_linear(const Variable& x, const Variable& weight, const Groups& groups);

/// For each token, the sum over its choices of the gate times the row: [..., n] from rows [groups.rows(), n]
/// and gates [..., k]. It is formed in fp32, and has the rows' dtype.
Variable collect(const Variable& rows, const Variable& gates, const Groups& groups);

namespace detail {
/// Checks grouped_linear()'s operands, and returns room for its result.
Tensor grouped_result(const Variable& x, const Variable& weight, const Groups& groups);
}  // namespace detail

}  // namespace wg
