#include <algorithm>
#include <ostream>
#include <utility>

#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/core/lender.h>
#include <widegrad/kernels/copy.h>

namespace wg {

using detail::Node;

namespace {

void finish_pending(detail::VariableState& state) {
  if (state.deferred) state.deferred->resolve();
  if (!state.before_read) return;
  const auto action = std::exchange(state.before_read, nullptr);
  try {
    action();
  } catch (...) {
    state.before_read = action;  // the value is still not ready, so the next read must not succeed
    throw;
  }
}

}  // namespace

void HookHandle::remove() {
  if (remover_) std::exchange(remover_, nullptr)();
}

Variable::Variable(Tensor value) {
  if (value.defined())
    state_ = std::make_shared<detail::VariableState>(detail::VariableState{std::move(value)});
}

Variable Variable::parameter(const Tensor& value, std::optional<DType> grad_dtype) {
  Variable result(kernels::contiguous(value));
  result.set_requires_grad(true);
  if (grad_dtype) result.set_grad_dtype(*grad_dtype);
  return result;
}

detail::VariableState& Variable::state() const {
  WG_REQUIRE(defined(), "the variable is undefined");
  return *state_;
}

Node& Variable::leaf(const char* op) const {
  WG_REQUIRE(
      is_leaf(),
      "{}: needs a leaf, but this variable is the result of '{}'; on_grad() shows the gradient of a result",
      op, state_->node->name);
  if (!state_->node) {
    WG_REQUIRE(is_float(dtype()), "{}: only fp32, bf16 and fp16 have gradients, got {}", op, dtype());
    state_->node = std::make_shared<Node>(Node::Kind::leaf, "leaf", state_->value, DType::fp32);
    state_->node->frozen = true;
  }
  return *state_->node;
}

const Tensor& Variable::value() const& {
  finish_pending(state());
  detail::before_op(state_->value);
  return state_->value;
}

const Shape& Variable::shape() const& { return state().value.shape(); }
DType Variable::dtype() const { return state().value.dtype(); }
Device Variable::device() const { return state().value.device(); }
bool Variable::requires_grad() const { return state().node && !state_->node->frozen; }
bool Variable::is_leaf() const { return !state().node || state_->node->kind == Node::Kind::leaf; }

void Variable::backward(const Tensor& seed) const { detail::backward(*this, seed, detail::Seeding::plain); }

void detail::backward(const Variable& root, const Tensor& seed, Seeding seeding) {
  WG_REQUIRE(
      root.requires_grad(),
      "backward: this variable depends on no parameter that needs a gradient, or was made under NoGrad");
  const VariableState& state = VariableAccess::state(root);
  if (seed.defined()) {
    WG_REQUIRE(seed.shape() == root.shape() && seed.device() == root.device() && is_float(seed.dtype()),
               "backward: the seed is {}, but the variable is {}", describe(seed), describe(state.value));
    return run_backward(state.node, seed, seeding);
  }
  WG_REQUIRE(root.numel() == 1, "backward: shape {} is not one element, so it needs a seed; or sum it first",
             root.shape());
  const Tensor one = Tensor::empty(root.shape(), state.node->grad_dtype, root.device());
  kernels::fill(one, 1);
  run_backward(state.node, one, seeding);
}

HookHandle Variable::on_grad(std::function<void(const Tensor&)> hook) const {
  WG_REQUIRE(hook != nullptr, "on_grad: the hook is empty");
  Node& node = is_leaf() ? leaf("on_grad") : *state_->node;
  node.hooks.push_back(std::make_shared<std::function<void(const Tensor&)>>(std::move(hook)));
  return HookHandle([weak_node = std::weak_ptr(state_->node), weak_hook = std::weak_ptr(node.hooks.back())] {
    if (const auto alive = weak_node.lock()) alive->hooks.remove(weak_hook.lock());
  });
}

void Variable::set_requires_grad(bool on) const {
  if (on || state().node) leaf("set_requires_grad").frozen = !on;
}

DType Variable::grad_dtype() const {
  return state().node ? state_->node->grad_dtype : is_float(dtype()) ? DType::fp32 : dtype();
}

void Variable::set_grad_dtype(DType dtype) const {
  Node& node = leaf("set_grad_dtype");
  WG_REQUIRE(is_float(dtype), "set_grad_dtype: needs fp32, bf16 or fp16, got {}", dtype);
  WG_REQUIRE(
      !node.bound || dtype == node.grad_dtype,
      "set_grad_dtype: an optimizer owns this gradient as {}; set the dtype before making the optimizer",
      node.grad_dtype);
  if (node.grad.defined()) node.grad = kernels::cast(node.grad, dtype);
  node.grad_dtype = dtype;
  node.own_grad_dtype = true;
}

bool Variable::has_own_grad_dtype() const { return state().node && state_->node->own_grad_dtype; }

void Variable::keep_dtype(std::optional<DType> dtype) const {
  WG_REQUIRE(is_leaf() && is_float(dtype.value_or(DType::fp32)),
             "keep_dtype: needs a parameter, and fp32, bf16 or fp16");
  state().kept_dtype = dtype;
}

std::optional<DType> Variable::kept_dtype() const { return state().kept_dtype; }

Tensor Variable::grad() const {
  if (!state().node) return {};
  const Node& node = leaf("grad");
  return node.has_grad ? node.grad : Tensor();
}

void Variable::zero_grad() const {
  if (!state().node) return;
  Node& node = leaf("zero_grad");
  node.has_grad = node.partial = false;
  if (node.bound) return;
  node.grad = {};  // whoever still holds the old gradient keeps its values
  if (!node.own_grad_dtype) node.grad_dtype = DType::fp32;  // a recipe's ends with its optimizer
}

const std::vector<RowPart>& Variable::row_parts() const { return leaf("row_parts").row_parts; }

void Variable::set_row_parts(std::vector<RowPart> parts) const {
  int64_t rows = 0;
  for (const RowPart& part : parts) {
    WG_REQUIRE(part.rows > 0, "set_row_parts: the part '{}' has {} rows", part.name, part.rows);
    rows += part.rows;
  }
  WG_REQUIRE(parts.empty() || (rank() >= 1 && rows == size(std::max(rank() - 2, 0))),
             "set_row_parts: the parts have {} rows, and the parameter has shape {}", rows, shape());
  leaf("set_row_parts").row_parts = std::move(parts);
}

void Variable::set_value(const Tensor& value) const {
  WG_REQUIRE(value.defined() && value.shape() == shape() && is_float(value.dtype()),
             "set_value: needs a float tensor of shape {}, got {}", shape(), describe(value));
  Node& node = leaf("set_value");
  WG_REQUIRE(!node.bound || value.device() == node.device,
             "set_value: an optimizer owns this parameter on {}; move the model before making the optimizer",
             node.device);
  finish_pending(*state_);  // whatever was pending concerns the old memory
  state_->value = kernels::contiguous(value);
  node.device = value.device();
  node.grad = node.grad.to(node.device);
}

void Variable::bind_grad(const Tensor& buffer) const {
  Node& node = leaf("bind_grad");
  if (buffer.defined()) {
    WG_REQUIRE(buffer.shape() == shape() && buffer.is_contiguous() && is_float(buffer.dtype()) &&
                   buffer.device() == device(),
               "bind_grad: needs a contiguous float tensor like {}, got {}", describe(state_->value),
               describe(buffer));
    if (node.has_grad) kernels::copy_into(buffer, node.grad);
    node.grad = buffer;
    node.grad_dtype = buffer.dtype();
  }
  node.bound = buffer.defined();
  if (!node.has_grad) zero_grad();
}

void Variable::before_next_read(std::function<void()> action) const {
  state().before_read = std::move(action);
}

std::ostream& operator<<(std::ostream& out, const Variable& variable) {
  if (!variable.defined()) return out << "an undefined variable";
  out << variable.value();
  if (variable.requires_grad()) out << ", " << variable.grad_dtype() << " grad";
  return out;
}

}  // namespace wg
