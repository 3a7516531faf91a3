#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/record_copy.h>
#include <widegrad/autograd/recurrent_ops.h>
#include <widegrad/kernels/convolution.h>
#include <widegrad/kernels/delta_rule.h>

namespace wg {

Variable causal_conv(const Variable& x, const Variable& weight, const Documents& documents) {
  detail::require_defined("causal_conv", {{"x", x}, {"the weight", weight}});
  return record("causal_conv", kernels::causal_conv(x.value(), weight.value(), documents), {x, weight},
                [x = x.value(), weight = weight.value(), documents](const Tensor& dy, Sinks& grad) {
                  kernels::causal_conv_backward(grad[0], grad[1], dy, x, weight, documents);
                });
}

Variable delta_rule(const Variable& q, const Variable& k, const Variable& v, const Variable& g,
                    const Variable& beta, const Documents& documents) {
  detail::require_defined("delta_rule", {{"q", q}, {"k", k}, {"v", v}, {"g", g}, {"beta", beta}});
  const std::vector<Variable> inputs = {q, k, v, g, beta};
  const kernels::DeltaInputs in = {q.value(), k.value(), v.value(), g.value(), beta.value(), documents};
  if (!needs_grad(inputs)) return detail::record_constant("delta_rule", kernels::run_delta_rule(in), inputs);
  const kernels::DeltaResult result = kernels::delta_rule(in);
  return record("delta_rule", result.out, inputs,
                [in, states = result.states](const Tensor& dy, Sinks& grad) {
                  kernels::delta_rule_backward({grad[0], grad[1], grad[2], grad[3], grad[4]}, dy, in, states);
                });
}

}  // namespace wg
