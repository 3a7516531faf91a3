// Module's step sums, and the hook that reads them.
#include <algorithm>
#include <mutex>

#include <widegrad/autograd/leaves.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/module.h>

namespace wg::nn {

const Tensor& Module::add_step_sum(const Shape& shape) {
  const Tensor zeros = Tensor::zeros(shape, DType::fp32, build_options().device);
  return buffers_.emplace_back(Buffer{{"", zeros}, BufferKind::step_sum}).value;
}

void Module::add_to(const Tensor& step_sum, const Variable& x) {
  WG_REQUIRE(x.shape() == step_sum.shape(), "add_to: the step sum has shape {}, got {}", step_sum.shape(),
             x.shape());
  if (!training_ || wg::detail::modes().reports.muted) return;
  kernels::copy_into({step_sum, true}, kernels::cast(x.value(), DType::fp32));
  if (!summed_since_) {
    const std::vector<NamedParameter> all = parameters();
    const auto trained = std::ranges::find_if(all, &Variable::requires_grad, &NamedParameter::variable);
    if (trained != all.end()) summed_since_.emplace(wg::detail::stored_value(trained->variable));
  }
  if (!summed_since_ || !summed_since_->written()) return;
  static std::once_flag warned;
  std::call_once(warned, [] {
    logging::warning(
        "a layer's weights have changed and its step has not ended, so work such as balancing experts is "
        "left out; call optim::after_step() after each step of the optimizer");
  });
}

void Module::clear_step_sums() {
  summed_since_.reset();
  for (const Buffer& buffer : buffers_) {
    if (buffer.kind == BufferKind::step_sum) kernels::fill(buffer.value, 0);
  }
  for (const Child& child : children_) child.module->clear_step_sums();
}

void Module::end_step() {
  Variable total;
  std::vector<std::pair<Tensor, Tensor>> before;
  for (const Buffer& buffer : buffers_) {
    if (buffer.kind == BufferKind::step_sum)
      total = total.defined() ? total + sum(buffer.value) : sum(buffer.value);
  }
  for (const Buffer& buffer : buffers_) {
    if (total.defined() && buffer.kind == BufferKind::saved && is_float(buffer.value.dtype()))
      before.emplace_back(buffer.value, kernels::clone(buffer.value));
  }
  after_step();
  // A GPU's host does not wait to learn whether the sums were finite.
  for (const auto& [buffer, old] : before)
    kernels::copy_into(buffer, where(eq(total * 0, 0), buffer, old).value());
}

std::map<std::string, Tensor> detail::call_after_step(Module& model) {
  const NoGrad no_grad;
  std::map<std::string, std::vector<Variable>> logged;
  const std::function<void(Module&)> visit = [&](Module& module) {
    wg::detail::MetricSums metrics;
    if (module.is_training()) metrics.collect([&] { module.end_step(); });
    for (const auto& [name, value] : metrics.sums()) logged[name].emplace_back(value.view({1}));
    for (const Module::Child& child : module.children()) visit(*child.module);
  };
  visit(model);
  model.clear_step_sums();
  std::map<std::string, Tensor> means;
  for (const auto& [name, values] : logged) means[name] = mean(concat(values, 0)).value();
  return means;
}

}  // namespace wg::nn
