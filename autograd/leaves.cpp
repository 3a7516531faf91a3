#include <unordered_set>

#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/leaves.h>
#include <widegrad/core/log.h>

namespace wg::detail {
namespace {

std::unordered_set<const Node*> leaves_behind(const Variable& loss) {
  std::unordered_set<const Node*> leaves;
  const auto note = [&](const std::shared_ptr<Node>& node) {
    if (node && node->kind == Node::Kind::leaf) leaves.insert(node.get());
  };
  note(VariableAccess::node(loss));
  for (const auto& node : nodes_behind(VariableAccess::node(loss), 0)) {
    for (const auto& input : node->inputs) note(input);
  }
  return leaves;
}

}  // namespace

Seeding last_seeding(const Variable& leaf) { return VariableAccess::state(leaf).node->seeding; }

Fp8Use& fp8_use(const Variable& leaf) { return VariableAccess::state(leaf).fp8_use; }
bool& wide_stream(const Variable& leaf) { return VariableAccess::state(leaf).wide_stream; }

std::vector<bool> reached_by(const Variable& loss, const std::vector<Variable>& leaves) {
  const std::unordered_set<const Node*> behind = leaves_behind(loss);
  std::vector<bool> reached(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i)
    reached[i] = behind.contains(VariableAccess::node(leaves[i]).get());
  return reached;
}

// A layer that its model does not know of is never updated, reduced or saved, and yet the loss falls.
void warn_of_unowned_leaves(const Variable& loss) {
  std::unordered_set<const Node*> unowned = leaves_behind(loss);
  std::erase_if(unowned, [](const Node* leaf) { return leaf->bound; });
  if (unowned.empty()) return;
  const Node* oldest = *unowned.begin();
  for (const Node* leaf : unowned) oldest = leaf->order < oldest->order ? leaf : oldest;
  logging::warning(
      "the loss uses {} parameter(s) that no optimizer trains, such as one of shape {}; make each layer with "
      "add_module(), or freeze what should not train",
      unowned.size(), oldest->shape);
}

const Tensor& stored_value(const Variable& leaf) { return VariableAccess::state(leaf).value; }

Tensor bound_grad(const Variable& leaf) {
  const auto& node = VariableAccess::state(leaf).node;
  return node && node->bound ? node->grad : Tensor();
}

bool has_partial_grad(const Variable& leaf) {
  const auto& node = VariableAccess::state(leaf).node;
  return node && node->partial;
}

}  // namespace wg::detail
