// Ops that take or find indices. None of them narrows a gradient on its way to a parameter.
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record_copy.h>
#include <widegrad/kernels/along.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/kernels/exact.h>
#include <widegrad/kernels/topk.h>

namespace wg {
namespace {

Variable ranked_indices(const char* op, const Variable& x, int64_t k, int dim, bool largest) {
  detail::require_defined(op, {{"x", x}});
  return detail::record_constant(op, kernels::top_indices(op, x.value(), k, dim, largest), {x});
}

Variable gather_op(const char* op, const Variable& x, int dim, const Variable& index) {
  return detail::record_copy(op, kernels::gather(x.value(), dim, index.value()), {x, index},
                             [dim, index = index.value()](const Tensor& dy, Sinks& grad) {
                               kernels::scatter_add(grad[0], dim, index, dy);
                             });
}

/// Drops a dimension of size 1, unless asked to keep it.
Variable reduced(const Variable& y, int dim, bool keep_dim) {
  return keep_dim ? y : reshape(y, y.shape().without(dim));
}

Variable flattened(const char* op, const Variable& x) {
  detail::require_defined(op, {{"x", x}});
  return reshape(x, {x.numel()});
}

/// A NaN ranks above everything, and wins here either way, so that it is not hidden.
Variable extreme_indices(const char* op, const Variable& x, int dim, bool largest) {
  detail::require_defined(op, {{"x", x}});
  if (largest || !is_float(x.dtype())) return ranked_indices(op, x, 1, dim, largest);
  return ranked_indices(op, -x.detach(), 1, dim, true);
}

ValuesAndIndices extreme_along(const char* op, const Variable& x, int dim, bool keep_dim, bool largest) {
  const Variable indices = extreme_indices(op, x, dim, largest);
  return {reduced(gather_op(op, x, dim, indices), dim, keep_dim), reduced(indices, dim, keep_dim)};
}

Variable extreme(const char* op, const Variable& x, bool largest) {
  const Variable all = flattened(op, x);
  const Tensor top = kernels::gather(all.value(), 0, extreme_indices(op, all, 0, largest).value()).view({});
  return detail::record_copy(op, top, {all}, [all = all.value(), top](const Tensor& dy, Sinks& grad) {
    // If there is a NaN then that is the result, which equals nothing.
    const Variable ties = maximum(eq(all, top), ne(all, all));
    const Variable share = dy / sum(cast(ties, DType::bf16));
    kernels::copy_into(grad[0], where(ties, share, 0).value());
  });
}

}  // namespace

Tensor arange(int64_t count, DType dtype, Device device) {
  WG_REQUIRE(count >= 0, "arange: the count must not be negative, got {}", count);
  if (count > 0) kernels::number_as("arange", dtype, static_cast<double>(count - 1));
  Tensor y = Tensor::empty({count}, dtype, device);
  kernels::exact_into("arange", y, kernels::Exact::place);
  return y;
}

Variable gather(const Variable& x, int dim, const Variable& index) {
  detail::require_defined("gather", {{"x", x}, {"the index", index}});
  dim = kernels::check_dim("gather", x.value(), dim);
  Variable part = x;
  for (int other = 0; other < x.rank() && index.rank() == x.rank(); ++other) {
    if (other != dim && index.size(other) < x.size(other)) part = slice(part, other, 0, index.size(other));
  }
  return gather_op("gather", part, dim, index);
}

Variable index_select(const Variable& x, int dim, const Variable& index) {
  detail::require_defined("index_select", {{"x", x}, {"the index", index}});
  return detail::record_copy("index_select", kernels::index_select(x.value(), dim, index.value()), {x, index},
                             [dim, index = index.value()](const Tensor& dy, Sinks& grad) {
                               kernels::index_add(grad[0], dim, index, dy);
                             });
}

Variable index_add(const Variable& x, int dim, const Variable& index, const Variable& source) {
  detail::require_defined("index_add", {{"x", x}, {"the index", index}, {"the source", source}});
  WG_REQUIRE(is_float(x.dtype()), "index_add: needs fp32, bf16 or fp16, got {}", describe(x.value()));
  const Tensor y = Tensor::empty(x.shape(), promote(x.dtype(), source.dtype()), x.device());
  kernels::copy_into(y, x.value());
  kernels::index_add({y, true}, dim, index.value(), source.value());
  return detail::record_copy("index_add", y, {x, source, index},
                             [dim, index = index.value()](const Tensor& dy, Sinks& grad) {
                               grad.pass(0, dy);
                               if (grad.wanted(1)) grad.pass(1, kernels::index_select(dy, dim, index));
                             });
}

ValuesAndIndices topk(const Variable& x, int64_t k, int dim, bool largest) {
  const Variable indices = ranked_indices("topk", x, k, dim, largest);
  return {gather_op("topk", x, dim, indices), indices};
}

ValuesAndIndices max(const Variable& x, int dim, bool keep_dim) {
  return extreme_along("max", x, dim, keep_dim, true);
}
ValuesAndIndices min(const Variable& x, int dim, bool keep_dim) {
  return extreme_along("min", x, dim, keep_dim, false);
}
Variable max(const Variable& x) { return extreme("max", x, true); }
Variable min(const Variable& x) { return extreme("min", x, false); }

Variable argmax(const Variable& x, int dim, bool keep_dim) {
  return reduced(extreme_indices("argmax", x, dim, true), dim, keep_dim);
}
Variable argmin(const Variable& x, int dim, bool keep_dim) {
  return reduced(extreme_indices("argmin", x, dim, false), dim, keep_dim);
}
Variable argmax(const Variable& x) { return argmax(flattened("argmax", x), 0); }
Variable argmin(const Variable& x) { return argmin(flattened("argmin", x), 0); }

Variable argsort(const Variable& x, int dim, bool descending) {
  detail::require_defined("argsort", {{"x", x}});
  return ranked_indices("argsort", x, x.size(kernels::check_dim("argsort", x.value(), dim)), dim, descending);
}

Variable bincount(const Variable& index, int64_t count) {
  detail::require_defined("bincount", {{"the index", index}});
  return detail::record_constant("bincount", kernels::count_indices("bincount", index.value(), count),
                                 {index});
}

}  // namespace wg
