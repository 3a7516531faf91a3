// Variable: a tensor that remembers how it was made, so that gradients can flow back through it.
#pragma once

#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <widegrad/core/tensor.h>

namespace wg {

namespace detail {
struct Node;
struct VariableState;
struct VariableAccess;
}  // namespace detail

/// Removes a hook when asked to. Dropping the handle leaves the hook in place.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remover) : remover_(std::move(remover)) {}
  void remove();

 private:
  std::function<void()> remover_;
};

/// Rows of a packed parameter that are a matrix of their own, such as "k" in one projection for q, k and v.
struct RowPart {
  std::string name;
  int64_t rows = 0;
};

/// A cheap handle: copies are the same variable, and `const` protects only the handle.
class Variable {
 public:
  /// An undefined variable, which stands for "none".
  Variable() = default;
  /// A constant: no gradient flows to it.
  Variable(Tensor value);
  /// A leaf whose gradient is kept: in `grad_dtype` if that is given, and otherwise in fp32 or what an
  /// optimizer's recipe says, whatever the dtype of `value`.
  static Variable parameter(const Tensor& value, std::optional<DType> grad_dtype = {});

  bool defined() const { return state_ != nullptr; }
  bool is_same(const Variable& other) const { return state_ == other.state_; }

  // A temporary gives copies, so `const Tensor& y = f(x).value()` does not dangle.
  const Tensor& value() const&;
  Tensor value() const&& { return value(); }
  const Shape& shape() const&;
  Shape shape() const&& { return shape(); }
  DType dtype() const;
  Device device() const;
  int rank() const { return shape().rank(); }
  int64_t size(int dim) const { return shape()[dim]; }
  int64_t numel() const { return shape().numel(); }
  float item() const { return value().item(); }

  bool requires_grad() const;
  /// True unless an op recorded it.
  bool is_leaf() const;
  /// The same memory as a constant.
  Variable detach() const { return value(); }

  /// Runs the backward pass, adding to the gradient of each leaf that this variable depends on, and frees the
  /// graph. `seed` is this variable's own gradient; it may be left out for a single element. Passes on
  /// several threads that reach the same leaf take turns.
  void backward(const Tensor& seed = {}) const;

  /// Calls `hook` with this variable's gradient, once per backward pass, when it is complete. For a leaf that
  /// is grad(), with all that earlier passes added. A hook may change the gradient in place.
  HookHandle on_grad(std::function<void(const Tensor&)> hook) const;
  /// A gradient that a hook returned would be dropped: write it to the argument, with kernels::copy_into.
  template <class Hook>
  requires std::is_convertible_v<std::invoke_result_t<Hook&, const Tensor&>, Variable> HookHandle
  on_grad(Hook hook)
  const = delete;

  // Leaves only.

  /// False freezes the leaf.
  void set_requires_grad(bool on) const;
  /// The dtype in which this variable's gradient is stored. Ops' results use their own dtype; views and casts
  /// use that of their source.
  DType grad_dtype() const;
  /// Converts a gradient that is there already. Refused once an optimizer owns the gradient's memory.
  void set_grad_dtype(DType dtype) const;
  /// Whether set_grad_dtype() was called, in which case an optimizer keeps that choice over its recipe's.
  bool has_own_grad_dtype() const;
  /// Module::to() and optimizers then give the value this dtype, and not theirs. With none, they choose.
  void keep_dtype(std::optional<DType> dtype) const;
  std::optional<DType> kept_dtype() const;
  /// The sum of the backward passes since zero_grad(). Undefined if none has reached this leaf.
  Tensor grad() const;
  /// Forgets the gradient. No memory is cleared: the next backward pass overwrites it.
  void zero_grad() const;

  // Leaves only, for modules and optimizers.

  /// The parts that the rows of each matrix fall into, in order. Empty for a parameter that is not packed.
  const std::vector<RowPart>& row_parts() const;
  void set_row_parts(std::vector<RowPart> parts) const;
  /// Swaps in other memory of the same shape, of any float dtype and on any device.
  void set_value(const Tensor& value) const;
  /// Makes `buffer`, which is contiguous and has this shape, the home of the gradient, and its dtype the
  /// grad_dtype. A gradient that is there already moves along. An undefined buffer ends the arrangement.
  void bind_grad(const Tensor& buffer) const;
  /// Runs `action` once, just before value() is next read: to wait for an all-gather, say. It replaces any
  /// action still pending, and an empty one cancels that.
  void before_next_read(std::function<void()> action) const;

 private:
  friend struct detail::VariableAccess;
  detail::VariableState& state() const;
  detail::Node& leaf(const char* op) const;

  std::shared_ptr<detail::VariableState> state_;
};

/// A parameter with its dotted path in a model, such as "blocks.0.attention.qkv.weight".
struct NamedParameter {
  std::string name;
  Variable variable;
};

std::ostream& operator<<(std::ostream& out, const Variable& variable);

}  // namespace wg
