#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/group_ops.h>
#include <widegrad/autograd/saved.h>

namespace wg {

Variable spread(const Variable& x, const Groups& groups) {
  detail::require_defined("spread", {{"x", x}});
  const auto make = [groups, x = x.value()] {
    Tensor rows = Tensor::empty({groups.rows(), x.size(-1)}, x.dtype(), x.device());
    kernels::spread_into(rows, x, groups);
    return rows;
  };
  return remakeable(
      record("spread", make(), {x, groups.slots()},
             [groups](const Tensor& dy, Sinks& grad) { kernels::collect_into(grad[0], dy, groups); }),
      make);
}

Tensor detail::grouped_result(const Variable& x, const Variable& weight, const Groups& groups) {
  require_defined("grouped_linear", {{"x", x}, {"the weight", weight}});
  WG_REQUIRE(weight.rank() == 3 && weight.size(0) == groups.count() &&
                 x.shape() == Shape({groups.rows(), weight.size(2)}),
             "grouped_linear: needs x [{}, in] and weight [{}, out, in], got {} and {}", groups.rows(),
             groups.count(), x.shape(), weight.shape());
  return Tensor::empty({groups.rows(), weight.size(1)}, promote(x.dtype(), weight.dtype()), x.device());
}

Variable grouped_linear(const Variable& x, const Variable& weight, const Groups& groups) {
  const Tensor y = detail::grouped_result(x, weight, groups);
  kernels::grouped_matmul_into(y, x.value(), weight.value().t(), groups);
  return record("grouped_linear", y, {x, weight},
                [groups, x = weight.requires_grad() ? SavedInput(x) : SavedInput(), weight = weight.value()](
                    const Tensor& dy, Sinks& grad) {
                  if (grad[0]) kernels::grouped_matmul_into(grad[0], dy, weight, groups);
                  if (grad[1]) kernels::grouped_outer_into(grad[1], dy, x.value(), groups);
                });
}

Variable collect(const Variable& rows, const Variable& gates, const Groups& groups) {
  detail::require_defined("collect", {{"the rows", rows}, {"the gates", gates}});
  const Tensor y = Tensor::empty(groups.slots().shape().with(-1, rows.size(-1)), rows.dtype(), rows.device());
  kernels::collect_into(y, rows.value(), groups, gates.value());
  return record("collect", y, {rows, gates},
                [groups, rows = rows.value(), gates = gates.value()](const Tensor& dy, Sinks& grad) {
                  if (grad[0]) kernels::spread_into(grad[0], dy, groups, gates);
                  if (grad[1]) kernels::choice_dots_into(grad[1], dy, rows, groups);
                });
}

}  // namespace wg
