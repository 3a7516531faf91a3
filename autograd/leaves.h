// What the owner of some leaves' memory, which is an optimizer, needs to know about them. Internal.
#pragma once

#include <vector>

#include <widegrad/autograd/variable.h>

namespace wg::detail {

/// What a backward pass's seed holds: what its caller chose, an optimizer's weight, or that times a loss
/// scale.
enum class Seeding : uint8_t { plain, weighted, scaled };

/// root.backward(seed), which tells the leaves that it reaches how it was seeded.
void backward(const Variable& root, const Tensor& seed, Seeding seeding);
/// That of the last pass to reach the leaf. In the leaf's hook it is the running pass.
Seeding last_seeding(const Variable& leaf);

/// Whether a parameter belongs to a projection that suits fp8 and, if so, whether that has been turned on.
enum class Fp8Use : uint8_t { none, off, on };
Fp8Use& fp8_use(const Variable& leaf);

/// Whether the model that has this parameter keeps its residual stream in fp32. An optimizer sets it.
bool& wide_stream(const Variable& leaf);

/// For each of `leaves`, whether a backward pass from `loss` would reach it.
std::vector<bool> reached_by(const Variable& loss, const std::vector<Variable>& leaves);

/// Warns if that pass would reach a leaf whose gradient has no home from bind_grad().
void warn_of_unowned_leaves(const Variable& loss);

/// The value as it stands: nothing waits for it or fetches it.
const Tensor& stored_value(const Variable& leaf);

/// The buffer that bind_grad() was last given, whether or not it holds a gradient.
Tensor bound_grad(const Variable& leaf);

/// Whether a backward pass that was to add to the gradient threw.
bool has_partial_grad(const Variable& leaf);

}  // namespace wg::detail
