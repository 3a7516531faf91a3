#include <algorithm>
#include <unordered_set>

#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/recompute.h>

namespace wg {
namespace {

using detail::Nodes;

/// The nodes that a segment's ops and views read and that are not among them, once each.
Nodes segment_inputs(const Nodes& inner) {
  Nodes inputs;
  std::unordered_set<const detail::Node*> listed;
  for (const auto& step : inner) listed.insert(step.get());
  for (const auto& step : inner) {
    for (const auto& input : step->inputs) {
      if (input && listed.insert(input.get()).second) inputs.push_back(input);
    }
  }
  return inputs;
}

/// Identifies those of `inputs` that existed before order `since`.
std::vector<uint64_t> orders_before(const Nodes& inputs, uint64_t since) {
  std::vector<uint64_t> orders;
  for (const auto& input : inputs) {
    if (input->order < since) orders.push_back(input->order);
  }
  std::sort(orders.begin(), orders.end());
  return orders;
}

}  // namespace

Variable recompute(std::function<Variable()> segment) {
  using detail::Node;
  using detail::VariableAccess;
  WG_REQUIRE(segment != nullptr, "recompute: the segment is empty");
  const RandomState random = detail::modes().random;
  const uint64_t since = Node::next_order();

  // The first run records as usual, which shows what the segment reads. Its graph is then dropped, and a
  // single node stands in for it, with everything that it read from outside as inputs.
  std::vector<WriteWatch> reads;
  Variable result = [&] {
    const detail::ModeScope<std::vector<WriteWatch>*, &detail::Modes::reads> watching(&reads);
    return segment();
  }();
  if (auto* outer = detail::modes().reads) outer->insert(outer->end(), reads.begin(), reads.end());
  const auto inner = detail::nodes_behind(VariableAccess::node(result), since);
  if (inner.empty()) return result;
  auto node = std::make_shared<Node>(Node::Kind::op, "recompute", result.value(), result.grad_dtype());
  node->of_parameters = inner.front()->of_parameters;
  node->inputs = segment_inputs(inner);
  node->watches = std::move(reads);
  node->watches.emplace_back(result.value());

  node->backward = [segment = std::move(segment), random, draws = detail::modes().random.draws,
                    read = orders_before(node->inputs, since)](const Tensor& dy, Sinks& /*grad*/) {
    const uint64_t again = Node::next_order();
    std::shared_ptr<Node> root;
    {
      const GradScope recording(true);
      const RandomScope same_masks(random);
      const detail::ReportScope reported_already({.muted = true});
      root = VariableAccess::node(segment());
      WG_REQUIRE(
          detail::modes().random.draws == draws,
          "recompute: the segment drew other random numbers the second time; switch between train() and "
          "eval() only after the backward pass");
    }
    // The pass around this one runs and reports only what the first run read.
    WG_REQUIRE(orders_before(segment_inputs(detail::nodes_behind(root, again)), again) == read,
               "recompute: the segment used other variables the second time; capture variables by value, and "
               "freeze or thaw none before the backward pass");
    WG_REQUIRE(root && root->shape == dy.shape(),
               "recompute: the segment gave another result the second time");
    detail::run_nested_backward(root, dy, again);
  };
  return detail::as_mean(VariableAccess::make(result.value(), std::move(node)), detail::holds_mean(result));
}

}  // namespace wg
