// A deferred value: an op's result that is written when it is first read, unless the op's backward pass,
// which gets it for nothing, comes first. Linear arithmetic on deferred scalars is deferred too. Internal.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <widegrad/autograd/variable.h>

namespace wg::detail {

using Arithmetic = std::function<Variable(const Variable&, const Variable&)>;

/// The work that is still owed to one variable's value.
class Deferred : Scoped {
 public:
  /// `write` computes the value from `inputs`, of which there is at least one.
  Deferred(const char* op, const std::vector<Tensor>& inputs, std::function<void()> write);

  /// Where to write `value`, so that the late write does not count as tampering with an op's result.
  static Tensor destination(const Tensor& value) { return value.carve(0, value.shape()); }

  /// Writes the value if that is still owed. Refuses if an input has changed since the op ran.
  void resolve();
  /// Says that the value has been written. That frees the inputs, and writes each sum or multiple that was
  /// waiting for this value alone, so a CUDA graph that holds the backward pass holds those writes too.
  void finish();

 private:
  friend Variable stand_in(const Variable& x);
  friend bool can_defer(const Variable& a, const Variable& b);
  friend Variable defer(const Arithmetic& f, const Variable& a, const Variable& b);

  /// Null unless the variable's value is still owed.
  static std::shared_ptr<Deferred> owed_to(const Variable& variable);
  bool inputs_changed() const;
  /// Whether the op went into a CUDA graph and work that is queued now does not, or the reverse.
  bool across_capture() const;

  const char* op_;
  Device device_;
  bool captured_;
  std::vector<WriteWatch> inputs_;
  std::function<void()> write_;                   ///< Empty once nothing is owed.
  std::vector<std::shared_ptr<Deferred>> terms_;  ///< The inputs that are deferred themselves.
  std::vector<std::weak_ptr<Deferred>> users_;    ///< Those that have this among their terms.
  int64_t ops_ = 1;                               ///< This one and those behind its terms.
};

/// Makes each read of `result` resolve `deferred` first.
Variable with_deferred(Variable result, std::shared_ptr<Deferred> deferred);

/// x's memory and its place in the graph, for an op that does not read its value. Reading it resolves
/// nothing.
Variable stand_in(const Variable& x);

/// Whether these are scalars, one of them is deferred, and nothing needs the result of an op on them now.
bool can_defer(const Variable& a, const Variable& b = {});

/// f(a, b) as a deferred value, where can_defer(a, b). f is one op, whose gradients do not depend on the
/// value of a deferred operand. It is called now to record the op, and again for the value.
Variable defer(const Arithmetic& f, const Variable& a, const Variable& b = {});

}  // namespace wg::detail
