// Sums over dimensions.
#pragma once

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// out (+)= scale * the sum of `x` over the dimensions along which the sink's shape broadcasts to x's.
/// This is the gradient of a broadcast, and so of a bias.
void sum_into(const Sink& out, const Tensor& x, float scale = 1);

/// out (+)= the sum of `x` along `dim` up to and including each element, or with `reverse` from it to the
/// end. The sums of int32 or of a mask are exact, wrap round, and need an int32 sink that overwrites.
void cumsum_into(const Sink& out, const Tensor& x, int dim, bool reverse = false);

// x is contiguous [outer, n, inner] and out is contiguous [outer, inner]. Sums over n, which may be billions
// long with outer = inner = 1, in a fixed order and without a serial fp32 sum's loss of accuracy.
WG_BACKENDS(void sum(const Sink& out, const Tensor& x, float scale))
// Both are contiguous [outer, n, inner], and either both floats or both int32.
WG_BACKENDS(void cumsum(const Sink& out, const Tensor& x, bool reverse))

}  // namespace wg::kernels
