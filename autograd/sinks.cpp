// Where a gradient goes: the heart of "a gradient's dtype belongs to the place it is written".
#include <algorithm>
#include <utility>

#include <widegrad/autograd/graph.h>
#include <widegrad/core/lender.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/reduce.h>

namespace wg {
namespace detail {
namespace {

/// The part of its owner's gradient that is this node's.
Tensor routed_gradient(const Node& node) {
  std::vector<const Node*> chain = {&node};
  while (chain.back()->is_routed()) chain.push_back(chain.back()->inputs[0].get());
  Tensor gradient = chain.back()->grad;
  for (auto view = chain.rbegin() + 1; view != chain.rend(); ++view) gradient = (*view)->map(gradient);
  return gradient;
}

}  // namespace

Node& Node::owner() {
  Node* node = this;
  while (node->is_routed()) node = node->inputs[0].get();
  return *node;
}

void Node::widen() {
  for (const auto& input : inputs) {
    if (input) grad_dtype = promote(grad_dtype, input->grad_dtype);
  }
}

void Node::unshare() {
  if (borrowed && !grad.is_sole_owner()) grad = kernels::clone(grad);
  borrowed = false;
}

Sink Node::claim(bool must_add) {
  Node& home = owner();
  if (!home.grad.defined()) home.grad = Tensor::empty(home.shape, home.grad_dtype, home.device);
  before_op(home.grad);
  home.unshare();
  // The first write overwrites, so nothing needs clearing unless that write covers only a part.
  if (!home.has_grad && (must_add || shape.numel() != home.shape.numel())) {
    kernels::fill(home.grad, 0);
    home.has_grad = true;
  }
  return {routed_gradient(*this), std::exchange(home.has_grad, true)};
}

void Node::receive(const Tensor& gradient) {
  if (kind == Kind::op && !has_grad && gradient.dtype() == grad_dtype && gradient.shape() == shape &&
      gradient.is_contiguous()) {
    grad = gradient;
    has_grad = borrowed = true;
  } else {
    kernels::sum_into(claim(false), gradient);
  }
}

BiasClaims::BiasClaims(const Nodes& pass) {
  for (auto node = pass.rbegin(); node != pass.rend(); ++node) {
    if ((*node)->bias) terms_[node->get()] = {};
    for (const auto& input : (*node)->inputs) {
      const auto term = terms_.find(input.get());
      if (term != terms_.end() && term->second.readers++ == 0) term->second.oldest_reader = node->get();
    }
  }
}

Sink BiasClaims::claim(Sinks& grad) {
  auto& terms = grad.biases_.terms_;
  const Nodes& inputs = grad.node_.inputs;
  const Node* const sum = inputs[0].get();
  if (!terms.contains(sum) || terms[sum].oldest_reader != &grad.node_ ||
      std::ranges::count(inputs, inputs[0]) > 1)
    return {};
  const auto found = terms.find(sum->inputs[sum->bias.value_or(0)].get());
  if (found == terms.end() || found->first->shape != sum->shape) return {};
  auto& [term, use] = *found;
  // A hook may change a gradient on its way, and another reader would add to it.
  if (use.readers != 1 || !sum->hooks.empty() || !term->hooks.empty() || term->grad_dtype != sum->grad_dtype)
    return {};
  Node* const leaf = term->bias ? term->inputs[*term->bias].get() : nullptr;
  // A gradient that is lent would take its memory sooner than planned.
  if (leaf == nullptr || leaf->kind != Node::Kind::leaf || leaf->shape != Shape{sum->shape[-1]} ||
      Loan::of(leaf->grad).lender != nullptr)
    return {};
  use.claimed = true;
  return leaf->claim(false);
}

bool BiasClaims::is_claimed(const Node& node, size_t input) const {
  return node.bias == input && terms_.at(&node).claimed;
}

}  // namespace detail

Sinks::Sinks(detail::Node& node, detail::BiasClaims& biases)
    : node_(node), biases_(biases), claims_(node.inputs.size()) {}

bool Sinks::wanted(size_t i) const {
  WG_REQUIRE(i < claims_.size(), "{}: its backward asks for gradient {}, but it recorded {} input(s)",
             node_.name, i, claims_.size());
  return node_.inputs[i] != nullptr && !biases_.is_claimed(node_, i);
}

const Sink& Sinks::operator[](size_t i) {
  static const Sink none;
  if (!wanted(i)) return none;
  if (!claims_[i]) {
    // When one variable is given twice, as in x * x, both sinks add, so they can be written in any order.
    detail::Node& input = *node_.inputs[i];
    const auto uses = std::count_if(node_.inputs.begin(), node_.inputs.end(), [&](const auto& other) {
      return other && &other->owner() == &input.owner();
    });
    const Sink sink = input.claim(uses > 1);
    claims_[i] = Claim{sink, sink.tensor.version()};
  }
  return claims_[i]->sink;
}

void Sinks::pass(size_t i, const Tensor& gradient) {
  if (!wanted(i)) return;
  if (!claims_[i]) return node_.inputs[i]->receive(gradient);
  auto& [sink, version] = *claims_[i];
  kernels::sum_into({sink.tensor, sink.accumulate || sink.tensor.version() != version}, gradient);
  sink.accumulate = true;
}

/// A sink that was to be overwritten and never was holds nothing, not whatever its memory held before.
void Sinks::drop_unwritten() {
  if (shapes_only()) return;  // no kernel writes
  for (size_t i = 0; i < claims_.size(); ++i) {
    if (!claims_[i]) continue;
    const auto& [sink, version] = *claims_[i];
    if (sink.tensor.version() == version && !sink.accumulate && sink.tensor.numel() > 0) {
      node_.inputs[i]->owner().has_grad = false;
    }
  }
}

void Sinks::check_written() const {
  for (const auto& claim : claims_) {
    if (claim && claim->sink.tensor.version() != claim->version) {
      detail::check_anomaly(node_.name.c_str(), "backward pass", claim->sink.tensor);
    }
  }
}

}  // namespace wg
