#include <utility>

#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/kernels/copy.h>

namespace wg {

void log_metric(std::string name, const Variable& value) {
  detail::MetricSums* const sums = detail::modes().reports.metrics;
  if (sums == nullptr) return;
  WG_REQUIRE(value.defined(), "log_metric: '{}' is undefined", name);
  WG_REQUIRE(value.numel() == 1, "log_metric: '{}' has shape {}; log its sum()", name, value.shape());
  const Device device = sums->device_.value_or(value.device());
  WG_REQUIRE(value.device() == device, "log_metric: '{}' is on {}, but the model is on {}", name,
             value.device(), device);
  if (sums->subject_ != nullptr && detail::modes().reports.subject == nullptr) sums->of_layers_.insert(name);
  const detail::VariableState& state = detail::VariableAccess::state(value);
  if (!state.deferred) return sums->add(name, value);
  // Reading it now would repeat the work of the backward pass. What is kept has none of the value's graph.
  sums->deferred_.emplace_back(std::move(name), detail::with_deferred(state.value, state.deferred));
}

detail::VariableSet::VariableSet(const std::vector<NamedParameter>& parameters) {
  for (const NamedParameter& each : parameters) insert(each.variable);
}

bool detail::VariableSet::insert(const Variable& variable) {
  return members_.insert(&VariableAccess::state(variable)).second;
}

bool detail::VariableSet::contains(const Variable& variable) const {
  return members_.contains(&VariableAccess::state(variable));
}

void detail::MetricSums::settle() {
  for (const auto& [name, value] : std::exchange(deferred_, {})) add(name, value);
}

void detail::MetricSums::add(const std::string& name, const Variable& value) {
  const bool known = sums_.contains(name);
  if (!known) sums_[name] = Tensor::empty({}, DType::fp32, value.device());
  kernels::copy_into(
      {sums_[name], known},
      kernels::cast(kernels::reshape(value.value(), {}), DType::fp32).to(sums_[name].device()));
}

}  // namespace wg
