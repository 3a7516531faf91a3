#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/saved.h>

namespace wg {

SavedInput::SavedInput(const Variable& x) {
  const auto& remake = detail::VariableAccess::state(x).remake;
  if (remake && !remake->watch.written()) {
    remake_ = remake->function;
  } else {
    value_ = x.value();
  }
}

Variable remakeable(Variable result, std::function<Tensor()> remake) {
  // A constant has no backward function that keeps its input, or notices a write to it.
  if (detail::modes().recompute_activations && result.requires_grad())
    detail::VariableAccess::state(result).remake = {std::move(remake), WriteWatch(result.value())};
  return result;
}

}  // namespace wg
