// Ops that only move or relabel elements. None of them narrows a gradient on its way to a parameter.
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record_copy.h>
#include <widegrad/kernels/copy.h>

namespace wg {
namespace {

using detail::record_copy;
using detail::VariableAccess;

void pass_to_source(const Tensor& dy, Sinks& grad) { grad.pass(0, dy); }

Variable view_op(const char* op, const Variable& x, const ViewMap& map) {
  return record_view(op, map(x.value()), x, map);
}

}  // namespace

Variable detail::record_copy(const char* op, const Tensor& value, const std::vector<Variable>& sources,
                             Backward backward) {
  Variable result = record(op, value, sources, std::move(backward));
  if (const auto node = VariableAccess::node(result)) node->widen();
  return result;
}

Variable contiguous(const Variable& x) {
  const auto node = VariableAccess::node(x);
  if (x.value().is_contiguous() && !(node && node->strided)) return x;
  return record_copy("contiguous", kernels::contiguous(x.value()), {x}, pass_to_source);
}

Variable reshape(const Variable& x, const Shape& shape) {
  return view_op("reshape", contiguous(x), [shape](const Tensor& whole) { return whole.view(shape); });
}

Variable transpose(const Variable& x, int dim0, int dim1) {
  return view_op("transpose", x, [=](const Tensor& whole) { return whole.transpose(dim0, dim1); });
}

Variable slice(const Variable& x, int dim, int64_t begin, int64_t end) {
  return view_op("slice", x, [=](const Tensor& whole) { return whole.slice(dim, begin, end); });
}

Variable cast(const Variable& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  WG_REQUIRE(dtype != DType::fp64 || !needs_grad({x}),
             "cast: no gradient flows through fp64; detach() first");
  const Tensor value = kernels::cast(x.value(), dtype);
  detail::check_anomaly("cast", "forward pass", value);
  return record_view("cast", value, x, [](const Tensor& whole) { return whole; });
}

Variable expand(const Variable& x, const Shape& shape) {
  return record_copy("expand", x.value().expand(shape), {x}, pass_to_source);
}

Variable concat(const std::vector<Variable>& parts, int dim) {
  WG_REQUIRE(!parts.empty(), "concat: needs at least one part");
  std::vector<int64_t> edges = {0};
  DType dtype = parts[0].dtype();
  for (const Variable& part : parts) {
    WG_REQUIRE(part.rank() == parts[0].rank() && part.shape().with(dim, 0) == parts[0].shape().with(dim, 0),
               "concat: shapes {} and {} differ outside dimension {}", parts[0].shape(), part.shape(), dim);
    WG_REQUIRE(part.dtype() == dtype || (is_float(part.dtype()) && is_float(dtype)),
               "concat: cannot mix {} and {}; cast one of them", dtype, part.dtype());
    edges.push_back(edges.back() + part.size(dim));
    dtype = promote(dtype, part.dtype());
  }
  const Tensor y = Tensor::empty(parts[0].shape().with(dim, edges.back()), dtype, parts[0].device());
  for (size_t i = 0; i < parts.size(); ++i) {
    kernels::copy_into(y.slice(dim, edges[i], edges[i + 1]), parts[i].value());
  }
  std::vector<Variable> labels;
  for (const Variable& part : parts) {
    if (part.value().labels().defined()) labels.emplace_back(part.value().labels());
  }
  if (labels.size() == parts.size()) y.set_labels(concat(labels, dim).value());
  Variable result = record_copy("concat", y, parts, [dim, edges](const Tensor& dy, Sinks& grad) {
    for (size_t i = 0; i + 1 < edges.size(); ++i) grad.pass(i, dy.slice(dim, edges[i], edges[i + 1]));
  });
  // Constants that are only joined to parameters are no data.
  if (const auto node = VariableAccess::node(result)) {
    node->of_parameters =
        std::ranges::all_of(node->inputs, [](const auto& part) { return !part || part->of_parameters; });
  }
  return result;
}

}  // namespace wg
