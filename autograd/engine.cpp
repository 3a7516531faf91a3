// The backward pass.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/lender.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>

namespace wg::detail {
namespace {

void call_hooks(Node& node) {
  if (!node.has_grad || node.hooks.empty()) return;
  node.unshare();
  // A copy of the list, since a hook may remove itself.
  for (const auto& hook : std::vector(node.hooks.begin(), node.hooks.end())) (*hook)(node.grad);
}

/// Keeps other threads' passes away from these leaves until the result is destroyed. It takes all at once.
ScopeExit claim_leaves(Nodes leaves) {
  static std::mutex mutex;
  static std::condition_variable released;
  const auto claimed = [](const auto& leaf) { return leaf->claimant != std::thread::id(); };
  std::unique_lock lock(mutex);
  // A hook may start a pass inside this thread's own.
  std::erase_if(leaves, [](const auto& leaf) { return leaf->claimant == std::this_thread::get_id(); });
  released.wait(lock, [&] { return std::ranges::none_of(leaves, claimed); });
  for (const auto& leaf : leaves) leaf->claimant = std::this_thread::get_id();
  return ScopeExit([leaves = std::move(leaves)] {
    const std::lock_guard relock(mutex);
    for (const auto& leaf : leaves) leaf->claimant = {};
    released.notify_all();
  });
}

/// Seeds a pass over `nodes`, refusing before any gradient has been touched.
void start_pass(const Nodes& nodes, Node& root, const Tensor& seed) {
  for (const auto& node : nodes) {
    WG_REQUIRE(node->kind != Node::Kind::op || node->backward,
               "backward: the graph behind '{}' was freed by an earlier backward pass; run the forward pass "
               "again, or add the losses and call backward once",
               node->name);
    WG_REQUIRE(std::none_of(node->watches.begin(), node->watches.end(), std::mem_fn(&WriteWatch::written)),
               "backward: an input or the result of '{}' was written in place after the op ran; write to a "
               "kernels::clone of it, or wait until after the backward pass",
               node->name);
    node->grad = {};  // left over if an earlier pass threw
    node->has_grad = node->borrowed = false;
  }
  root.receive(seed);
}

}  // namespace

Node::Node(Kind node_kind, const char* node_name, const Tensor& value, DType dtype)
    : kind(node_kind), name(node_name), shape(value.shape()), grad_dtype(dtype), device(value.device()) {}

Node::~Node() {
  // Left to the destructors, a long chain would overflow the stack.
  Nodes doomed = std::move(inputs);
  while (!doomed.empty()) {
    const std::shared_ptr<Node> node = std::move(doomed.back());
    doomed.pop_back();
    if (node.use_count() != 1) continue;
    std::move(node->inputs.begin(), node->inputs.end(), std::back_inserter(doomed));
    node->inputs.clear();
  }
}

uint64_t Node::next_order() {
  static std::atomic<uint64_t> counter = 0;
  return ++counter;
}

void Node::propagate(BiasClaims& claims) {
  call_hooks(*this);
  const Tensor dy = std::exchange(grad, {});
  const bool reached = std::exchange(has_grad, false);
  borrowed = false;
  if (kind == Kind::view) {
    // Only a hooked view has a gradient of its own. Views keep no tensors, so they serve any number of
    // passes.
    if (!reached) return;
    const Sink source = inputs[0]->claim(shape.numel() != inputs[0]->shape.numel());
    return kernels::copy_into({map(source.tensor), source.accumulate}, dy);
  }
  const Backward function = std::exchange(backward, nullptr);
  const std::vector<WriteWatch> operands = std::exchange(watches, {});
  if (!reached) return;
  std::vector<std::shared_ptr<Lender>> lenders;
  for (const WriteWatch& operand : operands) {
    if (auto lender = Loan::lender_of(operand)) lenders.emplace_back(std::move(lender))->before_op();
  }
  Sinks sinks(*this, claims);
  const ScopeExit tidy([&] { sinks.drop_unwritten(); });
  function(dy, sinks);
  sinks.check_written();
  for (const auto& lender : lenders) lender->after_op();
}

Nodes nodes_behind(const std::shared_ptr<Node>& root, uint64_t since) {
  Nodes nodes;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const std::shared_ptr<Node>& node) {
    if (node && node->kind != Node::Kind::leaf && node->order >= since && seen.insert(node.get()).second) {
      nodes.push_back(node);
    }
  };
  visit(root);
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const auto& input : nodes[i]->inputs) visit(input);
  }
  std::sort(nodes.begin(), nodes.end(), [](const auto& a, const auto& b) { return a->order > b->order; });
  return nodes;
}

void run_backward(const std::shared_ptr<Node>& root, const Tensor& seed, Seeding seeding) {
  const NoGrad no_grad;
  const Nodes nodes = nodes_behind(root, 0);
  const auto is_leaf = [](const std::shared_ptr<Node>& node) {
    return node && node->kind == Node::Kind::leaf;
  };
  Nodes leaves(is_leaf(root) ? 1 : 0, root);
  std::unordered_map<const Node*, int> uses_left;
  for (const auto& node : nodes) {
    for (const auto& input : node->inputs) {
      if (is_leaf(input) && uses_left[input.get()]++ == 0) leaves.push_back(input);
    }
  }
  const ScopeExit claim = claim_leaves(leaves);
  start_pass(nodes, *root, seed);
  // A pass that threw before it had added anything may simply be run again.
  if (std::ranges::none_of(leaves, &Node::has_grad)) {
    for (const auto& leaf : leaves) leaf->partial = false;
  }
  for (const auto& leaf : leaves) leaf->seeding = seeding;
  BiasClaims claims(nodes);
  try {
    if (is_leaf(root)) call_hooks(*root);
    for (const auto& node : nodes) {
      node->propagate(claims);
      // A leaf's gradient is complete after its last use. Data parallelism hangs on this signal alone.
      for (const auto& input : node->inputs) {
        if (is_leaf(input) && --uses_left[input.get()] == 0) call_hooks(*input);
      }
      if (node->kind == Node::Kind::op) node->inputs.clear();
    }
  } catch (...) {
    for (const auto& leaf : leaves) leaf->partial = true;
    throw;
  }
}

void run_nested_backward(const std::shared_ptr<Node>& root, const Tensor& seed, uint64_t since) {
  const Nodes nodes = nodes_behind(root, since);
  start_pass(nodes, *root, seed);
  BiasClaims claims(nodes);
  for (const auto& node : nodes) node->propagate(claims);
}

void check_anomaly(const char* op, const char* what, const Tensor& x) {
  if (!modes().anomaly || !is_float(x.dtype())) return;
  const int64_t count = kernels::count_non_finite(x);
  WG_ENSURE(count == 0, "anomaly: the {} of '{}' made {} NaN or infinite value(s) in {}", what, op, count,
            describe(x));
}

}  // namespace wg::detail
