// Lazy tensors know how to make their values, and take no memory until something reads or writes them. A
// part can be made alone, which lets a rank initialise or load only its own shard of a model.
#pragma once

#include <functional>

#include <widegrad/core/tensor.h>

namespace wg::kernels {

/// Fills the flat, contiguous `out` with a tensor's elements from number `first` on.
using Source = std::function<void(const Tensor& out, int64_t first)>;

/// An empty `source` leaves the values unset.
Tensor lazy(const Shape& shape, DType dtype, Device device, Source source);

/// Whether `x` is a lazy tensor, or a view of one, that has taken no memory so far.
bool is_lazy(const Tensor& x);
/// Whether it is lazy and has been given no values.
bool is_unset(const Tensor& x);

// These two write to `out`, of any layout: at once, or if it is lazy whenever its values are made. So the
// function has to own what it reads.

void assign(const Tensor& out, Source source);
/// `edit` gets a tensor with the shape and the values of `out`, on any device, and writes to it.
void modify(const Tensor& out, std::function<void(const Tensor&)> edit);

/// The values of `x`, contiguous. Those of a lazy tensor are made on the CPU, and it stays lazy.
Tensor values_of(const Tensor& x);

}  // namespace wg::kernels
