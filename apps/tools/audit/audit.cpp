#include <algorithm>
#include <cmath>
#include <utility>

#include <widegrad/apps/tools/audit/audit.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/language_model.h>
#include <widegrad/optim/optimizer.h>

namespace wg::train {
namespace {

/// How much of a recipe a pass has. Each adds to the one before.
enum class Rounded { nothing, weights, activations, logits, residual, gradients };

/// Runs a model under more and more of a recipe, from the same weights and buffers, and then puts it back.
class AuditedModel : wg::detail::Scoped {
 public:
  struct Pass {
    double loss = 0, loss_scale = 1;
    std::vector<Tensor> gradients;  ///< Of trained(), on the CPU, with the loss scale on them.
    std::vector<GradientPath> paths;
    std::vector<std::string> not_in_fp8;
  };

  AuditedModel(nn::Module& model, std::function<Variable(int64_t)> loss, const AuditOptions& options)
      : model_(model), loss_(std::move(loss)), options_(options) {
    for (const NamedParameter& each : model.parameters()) {
      const auto& node = wg::detail::VariableAccess::state(each.variable).node;
      WG_REQUIRE(!node || !node->bound, "audit: an optimizer owns '{}'; audit the model before making one",
                 each.name);
      saved_.push_back({each.variable, each.variable.value(), each.variable.grad_dtype()});
      if (each.variable.requires_grad()) trained_.push_back(each);
    }
    WG_REQUIRE(!trained_.empty(), "audit: the model has no parameter that needs a gradient");
    for (const nn::NamedBuffer& buffer : model.buffers())
      buffers_.emplace_back(buffer.value, kernels::clone(buffer.value));
  }

  const std::vector<NamedParameter>& trained() const { return trained_; }

  /// Whether that differs from the pass before it.
  bool adds_rounding(Rounded level) const {
    const optim::Recipe& recipe = options_.recipe;
    const bool narrow = recipe.param_dtype != DType::fp32;
    if (level == Rounded::logits) return narrow && language_model() != nullptr;
    if (level == Rounded::residual) return narrow && recipe.residual != optim::ResidualDtype::fp32;
    return std::ranges::any_of(saved_,
                               [&](const Saved& each) {
                                 if (level == Rounded::gradients)
                                   return each.variable.requires_grad() && grad_dtype_of(each) != DType::fp32;
                                 return each.variable.kept_dtype().value_or(recipe.param_dtype) !=
                                        DType::fp32;
                               }) ||
           (level == Rounded::activations && recipe.products == optim::Products::fp8);
  }

  Pass run(Rounded level, double loss_scale) {
    const optim::Recipe& recipe = options_.recipe;
    restore();
    if (level >= Rounded::weights) model_.to(recipe.param_dtype);
    std::vector<Variable> leaves;
    for (const Saved& each : saved_) {
      const Variable& variable = each.variable;
      if (level < Rounded::activations) variable.set_value(kernels::cast(variable.value(), DType::fp32));
      if (!variable.requires_grad()) continue;
      // set_grad_dtype() would count as the parameter's own choice from then on.
      const DType dtype = level < Rounded::gradients ? DType::fp32 : grad_dtype_of(each);
      variable.bind_grad(Tensor::empty(variable.shape(), dtype, variable.device()));
      leaves.push_back(variable);
    }
    nn::use_wide_residual(model_,
                          level >= Rounded::activations && recipe.param_dtype != DType::fp32 &&
                              (level < Rounded::residual || recipe.residual == optim::ResidualDtype::fp32));
    if (language_model() != nullptr) language_model()->set_fp32_logits(level < Rounded::logits);
    Pass pass{.loss_scale = loss_scale};
    if (level >= Rounded::activations && recipe.products == optim::Products::fp8)
      pass.not_in_fp8 = nn::use_fp8(model_);
    const GradScope recording(true);
    for (int64_t index = 0; index < options_.micro_batches; ++index) {
      const RandomScope same_masks({.step = index});
      const Variable loss = loss_(index);
      WG_REQUIRE(loss.defined() && loss.numel() == 1 && loss.requires_grad(),
                 "audit: the loss has to be one number that depends on the parameters");
      if (index == 0) pass.paths = gradient_paths(loss, leaves);
      loss.backward(
          Tensor::full(loss.shape(), options_.loss_weight * loss_scale, loss.dtype(), loss.device()));
      pass.loss += options_.loss_weight * loss.item();
    }
    for (const Variable& leaf : leaves) {
      pass.gradients.push_back(leaf.grad().defined() ? leaf.grad().to(Device::cpu())
                                                     : Tensor::zeros(leaf.shape(), leaf.grad_dtype()));
    }
    return pass;
  }

  void restore() {
    nn::use_fp8(model_, false);
    nn::use_wide_residual(model_, false);
    if (language_model() != nullptr) language_model()->set_fp32_logits(false);
    for (const auto& [variable, value, grad_dtype] : saved_) {
      variable.zero_grad();
      variable.bind_grad({});
      variable.set_value(value);
      if (variable.has_own_grad_dtype()) variable.set_grad_dtype(grad_dtype);
    }
    for (const auto& [buffer, value] : buffers_) kernels::copy_into(buffer, value);
    model_.clear_step_sums();
  }

 private:
  struct Saved {
    Variable variable;
    Tensor value;
    DType grad_dtype;
  };

  nn::LanguageModel* language_model() const { return dynamic_cast<nn::LanguageModel*>(&model_); }
  DType grad_dtype_of(const Saved& each) const {
    return each.variable.has_own_grad_dtype() ? each.grad_dtype : options_.recipe.grad_dtype;
  }

  nn::Module& model_;
  std::function<Variable(int64_t)> loss_;
  AuditOptions options_;
  std::vector<NamedParameter> trained_;
  std::vector<Saved> saved_;
  std::vector<std::pair<Tensor, Tensor>> buffers_;
};

template <class F>
double share_of_gradient(const std::vector<float>& reference, F counts) {
  int64_t all = 0, counted = 0;
  for (size_t i = 0; i < reference.size(); ++i) {
    if (reference[i] == 0) continue;
    ++all;
    counted += counts(i) ? 1 : 0;
  }
  return all == 0 ? 0 : double(counted) / double(all);
}

double share_unmoved(const std::vector<float>& weights, const std::vector<float>& gradient, DType dtype,
                     double step) {
  return visit_dtype(dtype, [&]<class T>(T) {
    const auto rounded = [](double value) { return convert<double>(convert<T>(value)); };
    return share_of_gradient(gradient, [&](size_t i) {
      const double weight = rounded(weights[i]);
      return rounded(weight - std::copysign(step, gradient[i])) == weight;
    });
  });
}

void measure_lost_updates(ParameterAudit& result, const std::vector<float>& weights,
                          const std::vector<float>& gradient, const AuditOptions& options) {
  result.lost_updates = result.lost_without_master =
      share_unmoved(weights, gradient, result.dtype, options.lr);
  const optim::Master master = options.recipe.with_own(result.dtype).master;
  if (master == optim::Master::kahan || master == optim::Master::byte) {
    // The remainder has as many bits again as a bf16.
    result.lost_updates = share_unmoved(weights, gradient, result.dtype, 256 * options.lr);
  } else if (master != optim::Master::none) {
    result.lost_updates = share_unmoved(weights, gradient, DType::fp32, options.lr);
  }
}

struct GradientSums {
  double difference = 0, reference = 0, own = 0, product = 0;

  void add(double got, double expected) {
    difference += (got - expected) * (got - expected);
    reference += expected * expected;
    own += got * got;
    product += got * expected;
  }
  double error() const { return difference == 0 ? 0 : std::sqrt(difference / reference); }
  double cosine() const {
    return difference == 0 ? 1 : product == 0 ? 0 : product / std::sqrt(own * reference);
  }
};

/// The squared L2 distance between two passes' gradients, or with no `b` the squared size of a's.
double squared_distance(const AuditedModel::Pass& a, const AuditedModel::Pass& b) {
  double sum = 0;
  for (size_t p = 0; p < a.gradients.size(); ++p) {
    const Tensor first = kernels::cast(a.gradients[p], DType::fp32),
                 second = b.gradients.empty() ? Tensor() : kernels::cast(b.gradients[p], DType::fp32);
    const float *x = first.data<float>(), *y = second.defined() ? second.data<float>() : nullptr;
    const double of_x = 1 / a.loss_scale, of_y = 1 / b.loss_scale;
    for (int64_t i = 0, count = first.numel(); i < count; ++i) {
      const double difference = x[i] * of_x - (y != nullptr ? y[i] * of_y : 0);
      sum += difference * difference;
    }
  }
  return sum;
}

/// Turns the roundings on one after another, and sees how far each moves the gradients.
ErrorSources find_sources(AuditedModel& subject, const AuditedModel::Pass& exact,
                          const AuditedModel::Pass& whole) {
  const double size = squared_distance(exact, {});
  const auto relative = [&](double squares) { return squares <= 0 ? 0 : std::sqrt(squares / size); };
  const auto next = [&](Rounded level, const AuditedModel::Pass& before) {
    if (!subject.adds_rounding(level)) return before;
    if (level == Rounded::residual && !subject.adds_rounding(Rounded::gradients)) return whole;
    return subject.run(level, whole.loss_scale);
  };
  ErrorSources sources;
  const AuditedModel::Pass weights = next(Rounded::weights, exact);
  sources.weights = relative(squared_distance(weights, exact));
  AuditedModel::Pass pass = next(Rounded::activations, weights);
  sources.activations = relative(squared_distance(pass, weights));
  {
    const AuditedModel::Pass without = std::exchange(pass, next(Rounded::logits, pass));
    sources.logits = relative(squared_distance(pass, without));
  }
  // The stream changes how every later activation rounds, so its share is what it adds to their error.
  const double before = squared_distance(pass, weights);
  pass = next(Rounded::residual, pass);
  sources.residual = relative(squared_distance(pass, weights) - before);
  if (subject.adds_rounding(Rounded::gradients))
    sources.micro_batches = relative(squared_distance(whole, pass));
  return sources;
}

void add_findings(Audit& audit, const ParameterAudit& parameter, bool has_gradient) {
  using enum AuditFinding::Kind;
  const optim::Recipe recipe = audit.options.recipe.with_own(parameter.dtype);
  const auto add = [&](AuditFinding::Kind kind, const std::string& text) {
    const auto known = std::ranges::find(audit.findings, text, &AuditFinding::text);
    (known == audit.findings.end() ? audit.findings.emplace_back(AuditFinding{kind, text, {}}) : *known)
        .parameters.push_back(parameter.name);
  };
  if (!has_gradient) {
    add(no_gradient,
        "The gradient is zero in fp32 too, so nothing was measured. That is so for a parameter that is not "
        "used, or that lies behind a weight that starts at zero; audit after a few steps.");
  }
  for (const PathStep& step : parameter.path.narrowings) {
    add(narrow_op,
        fmt::format("The gradient is rounded to {} at the op '{}' before it reaches its {} buffer, because a "
                    "parameter passes for a batch there. reshape() it to a matrix, or cast() it to {} first.",
                    step.dtype, step.op, parameter.grad_dtype, parameter.grad_dtype));
  }
  if (size_of(parameter.grad_dtype) < size_of(recipe.grad_dtype)) {
    add(narrow_gradient,
        fmt::format(
            "The gradient is kept in {} where the recipe has {}, so each micro-batch and rank rounds the "
            "sum again. Remove the group or the set_grad_dtype() that asks for that.",
            parameter.grad_dtype, recipe.grad_dtype));
  }
  if (parameter.overflow > 0) {
    add(overflow,
        recipe.loss_scaling == optim::LossScaling::dynamic
            ? "The gradient overflows at the first loss scale, so training skips steps until the scale "
              "has come down. bf16 needs no scale."
            : "The gradient is not finite, so training would skip the step. --detect-anomalies names "
              "the op at fault.");
  }
  if (parameter.underflow > 0.05) {
    add(underflow,
        fmt::format("Over 5% of the gradient is zero where fp32's is not. {}",
                    recipe.products == optim::Products::fp8
                        ? "One scale for a whole tensor drops its smallest values; try bf16-master."
                        : "bf16 and fp32 have the range for it, and fp16 only at a larger loss scale."));
  }
  if (parameter.lost_updates > 0.1) {
    const bool keeps_fp32 = parameter.dtype == DType::fp32 || recipe.master == optim::Master::fp32 ||
                            recipe.master == optim::Master::split;
    add(lost_updates, fmt::format("Rounding drops over 10% of updates of size {:g}. {}", audit.options.lr,
                                  recipe.rounding == optim::Rounding::stochastic
                                      ? "It is stochastic, and makes up for them with rare large ones."
                                  : keeps_fp32 ? "Even fp32 is too coarse for those; raise the rate."
                                               : "Keep an fp32 master, as bf16-master and bf16-split do, "
                                                 "round stochastically, or raise the rate."));
  }
  if (!parameter.path.steps.empty() && parameter.path.steps[0].op == "recompute")
    add(unseen_ops, "The ops inside recompute() cannot be seen. Turn it off to have their dtypes checked.");
}

}  // namespace

Audit audit(nn::Module& model, const std::function<Variable(int64_t)>& loss, const AuditOptions& options) {
  const optim::Recipe& recipe = options.recipe;
  recipe.validate();
  WG_REQUIRE(loss && options.micro_batches >= 1, "audit: needs a loss function and at least one micro-batch");
  WG_REQUIRE(options.lr > 0 && options.loss_weight > 0 && std::isfinite(options.lr + options.loss_weight),
             "audit: lr and loss_weight have to be positive, got {} and {}", options.lr, options.loss_weight);
  WG_REQUIRE(model.is_training() || recipe.products != optim::Products::fp8,
             "audit: a model uses fp8 only while it is training; call train() on it");
  const auto overflows = [](const AuditedModel::Pass& pass) {
    return std::ranges::any_of(pass.gradients,
                               [](const Tensor& x) { return kernels::count_non_finite(x) > 0; });
  };
  Audit result{options};
  if (recipe.loss_scaling == optim::LossScaling::dynamic)
    result.loss_scale = optim::Options().initial_loss_scale;

  AuditedModel subject(model, loss, options);
  AuditedModel::Pass first, settled, wide;
  try {
    settled = first = subject.run(Rounded::gradients, result.loss_scale);
    while (result.loss_scale > 1 && overflows(settled))
      settled = subject.run(Rounded::gradients, result.loss_scale /= 2);
    wide = subject.run(Rounded::nothing, 1);
    result.sources = find_sources(subject, wide, settled);
  } catch (...) {
    subject.restore();
    throw;
  }
  subject.restore();
  WG_REQUIRE(!overflows(wide),
             "audit: the gradients are not finite even in fp32; check the weights and the data");

  result.loss = settled.loss;
  result.fp32_loss = wide.loss;
  GradientSums all;
  for (size_t p = 0; p < subject.trained().size(); ++p) {
    const auto& [name, variable] = subject.trained()[p];
    const std::vector<float> expected = wide.gradients[p].to_vector(), got = settled.gradients[p].to_vector(),
                             at_first = first.gradients[p].to_vector();
    GradientSums sums;
    for (size_t i = 0; i < expected.size(); ++i) sums.add(got[i] / result.loss_scale, expected[i]);
    all.difference += sums.difference;
    all.reference += sums.reference;
    ParameterAudit parameter = {
        .name = name,
        .dtype = variable.kept_dtype().value_or(recipe.param_dtype),
        .grad_dtype = settled.gradients[p].dtype(),
        .error = sums.error(),
        .cosine = sums.cosine(),
        .underflow = share_of_gradient(expected, [&](size_t i) { return got[i] == 0; }),
        .overflow = share_of_gradient(expected, [&](size_t i) { return !std::isfinite(at_first[i]); }),
        .path = settled.paths[p]};
    measure_lost_updates(parameter, variable.value().to_vector(), expected, options);
    add_findings(result, parameter, sums.reference > 0);
    result.parameters.push_back(std::move(parameter));
  }
  result.error = all.error();
  if (!settled.not_in_fp8.empty())
    result.findings.push_back({AuditFinding::Kind::not_in_fp8,
                               nn::describe_left_out_of_fp8(settled.not_in_fp8) + ".", settled.not_in_fp8});
  return result;
}

}  // namespace wg::train
