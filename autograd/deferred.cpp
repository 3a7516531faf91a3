#include <algorithm>
#include <utility>

#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/stream.h>
#include <widegrad/kernels/copy.h>

namespace wg::detail {
namespace {

/// Resolving and destroying a deferred value recurse through its terms, so a longer expression is read
/// instead.
constexpr int64_t kMostDeferredOps = 1024;

}  // namespace

Deferred::Deferred(const char* op, const std::vector<Tensor>& inputs, std::function<void()> write)
    : op_(op),
      device_(inputs[0].device()),
      captured_(Stream::current(device_).capturing()),
      inputs_(inputs.begin(), inputs.end()),
      write_(std::move(write)) {}

bool Deferred::inputs_changed() const { return std::ranges::any_of(inputs_, &WriteWatch::written); }

bool Deferred::across_capture() const { return captured_ != Stream::current(device_).capturing(); }

void Deferred::resolve() {
  // A copy, since the last term to finish resolves this value, which clears the list.
  for (const auto& term : std::vector(terms_)) term->resolve();
  if (!write_) return;
  WG_REQUIRE(!inputs_changed(),
             "{}: an input changed before the result was read; read it or call backward first", op_);
  write_();
  // A graph's launches do not repeat a write that is outside it, so each read has to.
  if (!across_capture()) finish();
}

void Deferred::finish() {
  write_ = nullptr;
  terms_.clear();
  for (const auto& weak : std::exchange(users_, {})) {
    const auto user = weak.lock();
    // One whose inputs changed is refused when it is read, and not in the middle of a backward pass.
    if (!user || user->inputs_changed()) continue;
    if (std::ranges::all_of(user->terms_, [](const auto& term) { return !term->write_; })) user->resolve();
  }
}

std::shared_ptr<Deferred> Deferred::owed_to(const Variable& variable) {
  if (!variable.defined()) return nullptr;
  const auto& deferred = VariableAccess::state(variable).deferred;
  return deferred && deferred->write_ ? deferred : nullptr;
}

Variable with_deferred(Variable result, std::shared_ptr<Deferred> deferred) {
  VariableAccess::state(result).deferred = std::move(deferred);
  return result;
}

Variable stand_in(const Variable& x) {
  if (!Deferred::owed_to(x)) return x;
  return as_mean(VariableAccess::make(VariableAccess::state(x).value, VariableAccess::node(x)),
                 holds_mean(x));
}

bool can_defer(const Variable& a, const Variable& b) {
  int64_t ops = 0;
  for (const Variable* operand : {&a, &b}) {
    if (operand->defined() && operand->numel() != 1) return false;
    if (const auto term = Deferred::owed_to(*operand)) {
      if (term->across_capture() || term->inputs_changed()) return false;
      ops += term->ops_;
    }
  }
  return ops > 0 && ops < kMostDeferredOps && grad_enabled() && !modes().anomaly;
}

Variable defer(const Arithmetic& f, const Variable& a, const Variable& b) {
  // On stand-ins the op checks its operands and records its backward function; only the value means nothing
  // yet.
  const Variable result = f(stand_in(a), stand_in(b));

  std::vector<std::shared_ptr<Deferred>> terms;
  std::vector<Tensor> values(2), watched;
  for (size_t i = 0; i < values.size(); ++i) {
    const Variable& operand = i == 0 ? a : b;
    if (auto term = Deferred::owed_to(operand)) {
      terms.push_back(std::move(term));
      watched.push_back(values[i] = VariableAccess::state(operand).value);
    } else if (operand.defined()) {
      // A copy neither changes with the operand nor keeps alive what the operand is a view of.
      values[i] = kernels::clone(operand.value());
    }
  }
  const auto deferred = std::make_shared<Deferred>("arithmetic on a deferred loss", watched,
                                                   [f, values, out = Deferred::destination(result.value())] {
                                                     kernels::copy_into(out, f(values[0], values[1]).value());
                                                   });
  for (const auto& term : terms) {
    term->users_.push_back(deferred);
    deferred->ops_ += term->ops_;
  }
  deferred->terms_ = std::move(terms);
  return with_deferred(result, deferred);
}

}  // namespace wg::detail
