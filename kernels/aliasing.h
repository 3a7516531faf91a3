// Destinations that share memory with themselves or with an input. Internal.
#pragma once

#include <string_view>

#include <widegrad/core/tensor.h>

namespace wg::kernels {

/// Refuses an undefined destination, and a broadcast one, whose elements would be written many times.
void check_writable(std::string_view op, const Tensor& out);

/// Whether the stretches of memory from each one's first element to its last meet.
bool may_overlap(const Tensor& a, const Tensor& b);
/// Whether they are the same elements in the same order.
bool is_same_view(const Tensor& a, const Tensor& b);

/// `x`, or a copy if writing `out` could change an element of it before a kernel has read that. An
/// elementwise kernel can work in place, so `out` itself needs no copy.
Tensor elementwise_input(const Tensor& x, const Tensor& out);

}  // namespace wg::kernels
