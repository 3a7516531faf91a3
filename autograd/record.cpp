#include <algorithm>

#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/lender.h>

namespace wg {

using detail::Node;
using detail::VariableAccess;

namespace {

/// Even an op that records nothing runs again under recompute(), and has to find the same inputs.
void note_read(const Variable& input) {
  std::vector<WriteWatch>* reads = detail::modes().reads;
  if (reads != nullptr && input.defined()) reads->emplace_back(input.value());
}

void end_loans(const std::vector<Variable>& inputs) {
  for (const Variable& input : inputs) {
    if (!input.defined()) continue;
    if (detail::Lender* lender = detail::Loan::of(VariableAccess::state(input).value).lender)
      lender->after_op();
  }
}

/// The graph does not know which constants are data. One counts as a mask or a table if it is a scalar, or
/// leaves the shape of a parameter as it was.
bool is_of_parameters(const Tensor& value, const std::vector<Variable>& inputs) {
  bool takes_constant = false, keeps_shape = false;
  for (const Variable& input : inputs) {
    if (!input.defined()) continue;
    const Node* const node = VariableAccess::state(input).node.get();  // a frozen parameter has one
    if (node != nullptr && !node->of_parameters) return false;
    takes_constant = takes_constant || (node == nullptr && input.rank() > 0);
    keeps_shape = keeps_shape || (node != nullptr && input.shape() == value.shape());
  }
  return !takes_constant || keeps_shape;
}

}  // namespace

bool needs_grad(const std::vector<Variable>& inputs) {
  return grad_enabled() && std::any_of(inputs.begin(), inputs.end(), [](const Variable& input) {
           return input.defined() && input.requires_grad();
         });
}

Variable record(const char* op, const Tensor& value, const std::vector<Variable>& inputs, Backward backward) {
  WG_REQUIRE(value.defined() && backward, "{}: record() needs a value and a backward function", op);
  detail::check_anomaly(op, "forward pass", value);
  std::ranges::for_each(inputs, note_read);
  std::shared_ptr<Node> node;
  if (needs_grad(inputs) && is_float(value.dtype())) {
    node = std::make_shared<Node>(Node::Kind::op, op, value, value.dtype());
    node->backward = std::move(backward);
    node->watches.emplace_back(value);
    for (const Variable& input : inputs) {
      node->inputs.push_back(VariableAccess::node(input));
      if (input.defined()) node->watches.emplace_back(input.value());
    }
    node->of_parameters = is_of_parameters(value, inputs);
    if (node->of_parameters) node->widen();
  }
  end_loans(inputs);
  return detail::as_mean(VariableAccess::make(value, std::move(node)),
                         value.rank() == 0 && std::ranges::any_of(inputs, detail::holds_mean));
}

bool detail::holds_mean(const Variable& x) {
  return x.defined() && VariableAccess::state(x).is_mean && (x.requires_grad() || !grad_enabled());
}

Variable detail::as_mean(Variable result, bool is_mean) {
  VariableAccess::state(result).is_mean = is_mean;
  return result;
}

void detail::require_defined(const char* op,
                             std::initializer_list<std::pair<const char*, const Variable&>> arguments) {
  for (const auto& [name, variable] : arguments)
    WG_REQUIRE(variable.defined(), "{}: {} is undefined", op, name);
}

Variable detail::record_add(const Tensor& value, const Variable& a, const Variable& b) {
  const auto backward = [](const Tensor& dy, Sinks& grad) {
    grad.pass(0, dy);
    grad.pass(1, dy);
  };
  return with_bias(record("add", value, {a, b}, backward), 1);
}

Variable detail::with_bias(Variable result, size_t bias) {
  if (const std::shared_ptr<Node> node = VariableAccess::node(result)) node->bias = bias;
  return result;
}

Variable detail::as_projection(Variable result, const Variable& x) {
  const std::shared_ptr<Node> node = VariableAccess::node(result);
  if (node && (!VariableAccess::state(x).node || x.rank() > 2)) {
    node->of_parameters = false;
    node->grad_dtype = result.dtype();
  }
  return result;
}

Variable record_view(const char* op, const Tensor& value, const Variable& source, ViewMap map) {
  note_read(source);
  if (!needs_grad({source}) || !is_float(value.dtype()))
    return detail::as_mean(value, detail::holds_mean(source));
  const auto source_node = VariableAccess::node(source);
  auto node = std::make_shared<Node>(Node::Kind::view, op, value, source_node->grad_dtype);
  node->inputs = {source_node};
  node->of_parameters = source_node->of_parameters;
  node->map = std::move(map);
  node->strided = source_node->strided || !source.value().is_contiguous() || !value.is_contiguous();
  return detail::as_mean(VariableAccess::make(value, std::move(node)), detail::holds_mean(source));
}

}  // namespace wg
