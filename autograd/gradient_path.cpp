#include <algorithm>
#include <map>
#include <set>

#include <widegrad/autograd/gradient_path.h>
#include <widegrad/autograd/graph.h>

namespace wg {
namespace {

using detail::Node;

/// The steps that are kept of a long way's start. All of each way would take the square of a model's depth.
constexpr size_t kNearestSteps = 32;

/// What follows a node on the way to the loss, through the newest reader of each.
struct WayOnward {
  int64_t ops = 0;
  const Node* last_but_one = nullptr;
};

bool takes_data(const Node& node) {
  if (node.of_parameters || node.kind == Node::Kind::view) return false;
  const auto with_gradient =
      std::ranges::count_if(node.inputs, [](const auto& input) { return bool(input); });
  // An op watches its result and each input that it was given.
  return node.name == "recompute" || std::ssize(node.watches) != with_gradient + 1;
}

}  // namespace

std::vector<GradientPath> gradient_paths(const Variable& loss, const std::vector<Variable>& leaves) {
  const auto nodes = detail::nodes_behind(detail::VariableAccess::node(loss), 0);
  std::map<const Node*, std::vector<const Node*>> readers;  // oldest first
  std::set<const Node*> of_parameters;
  for (auto next = nodes.rbegin(); next != nodes.rend(); ++next) {
    const Node& node = **next;
    bool alone = !takes_data(node);
    for (const auto& input : node.inputs) {
      if (!input) continue;
      readers[input.get()].push_back(&node);
      alone = alone && (input->kind == Node::Kind::leaf || of_parameters.contains(input.get()));
    }
    if (alone) of_parameters.insert(&node);
  }

  std::map<const Node*, WayOnward> onward;
  for (const auto& node : nodes) {
    if (readers[node.get()].empty()) continue;
    const WayOnward& rest = onward[readers[node.get()].back()];
    onward[node.get()] = {rest.ops + 1, rest.ops == 0 ? node.get() : rest.last_but_one};
  }

  std::vector<GradientPath> paths;
  for (const Variable& leaf : leaves) {
    const auto step_at = [&](const Node* node) {
      return PathStep{node->name, node->grad_dtype,
                      node->kind == Node::Kind::op && of_parameters.contains(node) &&
                          size_of(node->grad_dtype) < size_of(leaf.grad_dtype())};
    };
    GradientPath& path = paths.emplace_back();
    const Node* at = detail::VariableAccess::node(leaf).get();
    // A search through what depends on parameters alone, which remembers the way to its first finding.
    std::map<const Node*, const Node*> came_from;
    std::vector<const Node*> queue = {at};
    for (size_t i = 0; i < queue.size(); ++i) {
      for (const Node* reader : readers[queue[i]]) {
        if (!of_parameters.contains(reader) || !came_from.emplace(reader, queue[i]).second) continue;
        queue.push_back(reader);
        const PathStep step = step_at(reader);
        if (!step.narrows || std::ranges::count(path.narrowings, step) > 0) continue;
        if (path.narrowings.empty()) at = reader;
        path.narrowings.push_back(step);
      }
    }
    for (const Node* back = at; back != queue[0]; back = came_from.at(back))
      path.steps.insert(path.steps.begin(), step_at(back));
    while (!readers[at].empty()) {
      const WayOnward& rest = onward[at];
      const bool skips = path.steps.size() >= kNearestSteps && rest.ops > 2;
      if (skips) path.left_out = rest.ops - 2;
      at = skips ? rest.last_but_one : readers[at].back();
      path.steps.push_back(step_at(at));
    }
  }
  return paths;
}

}  // namespace wg
