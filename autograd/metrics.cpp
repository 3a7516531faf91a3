#include <utility>

#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/kernels/copy.h>

namespace wg {
namespace {

thread_local detail::MetricSums* metric_collector = nullptr;

}  // namespace

void log_metric(std::string name, const Variable& value) {
  if (metric_collector == nullptr) return;
  WG_REQUIRE(value.defined(), "log_metric: '{}' is undefined", name);
  WG_REQUIRE(value.numel() == 1, "log_metric: '{}' has shape {}; log its sum()", name, value.shape());
  WG_REQUIRE(value.device() == metric_collector->device_, "log_metric: '{}' is on {}, but the model is on {}",
             name, value.device(), metric_collector->device_);
  const detail::VariableState& state = detail::VariableAccess::state(value);
  if (!state.deferred) return metric_collector->add(name, value);
  // Reading it now would repeat the work of the backward pass. What is kept has none of the value's graph.
  metric_collector->deferred_.emplace_back(std::move(name),
                                           detail::with_deferred(state.value, state.deferred));
}

detail::ScopeExit detail::pause_metrics() {
  return ScopeExit([outer = std::exchange(metric_collector, nullptr)] { metric_collector = outer; });
}

Variable detail::MetricSums::collect(const std::function<Variable()>& forward) {
  const ScopeExit restore([outer = std::exchange(metric_collector, this)] { metric_collector = outer; });
  return forward();
}

void detail::MetricSums::settle() {
  for (const auto& [name, value] : std::exchange(deferred_, {})) add(name, value);
}

void detail::MetricSums::add(const std::string& name, const Variable& value) {
  const bool known = sums_.contains(name);
  if (!known) sums_[name] = Tensor::empty({}, DType::fp32, device_);
  kernels::copy_into({sums_[name], known}, kernels::cast(kernels::reshape(value.value(), {}), DType::fp32));
}

}  // namespace wg
