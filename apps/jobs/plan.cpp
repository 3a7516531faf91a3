// Measuring a plan. plan_advice.cpp shows it.
#include <algorithm>

#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/peft.h>

namespace wg::train {
namespace {

/// Tokens in a micro-batch, beyond which matrix products get no faster.
constexpr int64_t kAmpleCpuTokens = 4096, kAmpleGpuTokens = 65536;
/// The share of memory to plan for. The rest is for libraries' workspaces and the allocator's cache.
constexpr double kPlannedMemoryShare = 0.75;
/// The most that cuBLASLt is offered.
constexpr int64_t kGemmWorkspaceBytes = 32 << 20;
/// The head takes a step for each chunk of rows, so a larger micro-batch is scaled up from one of this size.
constexpr int64_t kMostTracedTokens = int64_t{1} << 22;

/// The plan's models as training has them, and their groups. Call it under ShapesOnly.
std::pair<JobModels, std::vector<optim::ParameterGroup>> planned_models(const MemoryPlan& plan) {
  const RandomScope unseen({});
  const DType dtype = plan.recipe().param_dtype;
  const auto& spec = std::get<nn::ModelSpec>(*plan.job.model);
  std::unique_ptr<nn::LanguageModel> model = spec.build(model_options(plan.job, dtype, Device::cpu()));
  if (plan.lora) nn::add_lora(*model, *plan.lora, nn::peft_sites(spec));
  std::vector<optim::ParameterGroup> groups = apply_groups(plan.job, *model);
  // As the optimizer does.
  model->to(dtype);
  nn::use_wide_residual(*model, plan.recipe().residual == optim::ResidualDtype::fp32);
  std::vector<ModelSource> companions;
  for (const ModelChoice& choice : plan.job.companions)
    companions.push_back({std::get<nn::ModelSpec>(choice)});
  return {JobModels(plan.job, std::move(model), companions, dtype, Device::cpu()), std::move(groups)};
}

data::ExampleLayout planned_layout(const MemoryPlan& plan, const JobModels& models) {
  if (plan.job.dataset) return plan.job.dataset->layout();
  const Shape row = {plan.seq_len() * (plan.job.objective_kind == ObjectiveKind::dpo ? 2 : 1)};
  data::ExampleLayout layout = {row, DType::int32, row, DType::int32};
  // The data is not read yet, and a program's objective may ask for the documents of packed rows.
  const auto shares_rows = [](const auto& model) { return model->supports_documents(); };
  if (plan.job.objective && shares_rows(models.model) && std::ranges::all_of(models.companions, shares_rows))
    layout.fields[data::kDocumentsField] = {row, DType::int32};
  return layout;
}

int64_t activations_of(const MemoryPlan& plan, const PassCost& cost) {
  // Sharded weights are quantized at each use.
  const bool keeps_none = plan.recipe().products == optim::Products::fp8 && plan.job.zero == 3;
  return cost.activation_bytes - (keeps_none ? cost.kept_bytes : 0);
}

}  // namespace

MemoryPlan outline_plan(const OpenJob& open, Device device, int ranks) {
  MemoryPlan plan{.job = open.job, .device = device};
  Job& job = plan.job;
  job.model = open.model.spec;
  job.companions.clear();
  for (const ModelSource& companion : open.companions) job.companions.emplace_back(companion.spec);
  job.seq_len = open.seq_len;
  job.machine = {.ranks = ranks};
  job.dropout = 0;  // its masks are drawn again, and not kept
  if (open.model.lora) plan.lora = open.model.lora->config;
  return plan;
}

MemoryPlan measured_state(MemoryPlan plan) {
  const optim::Recipe recipe = plan.recipe();
  const optim::Sharding sharding = plan.job.sharding();
  recipe.validate();
  sharding.validate();
  const ShapesOnly shapes;
  const auto [models, groups] = planned_models(plan);
  const wg::detail::VariableSet own(models.model->parameters());

  plan.groups = group_sizes(plan.job, *models.model);
  plan.parameters = plan.trained = plan.companion_parameters = 0;
  std::vector<NamedParameter> held;
  int64_t base_bytes = 0, saved_bytes = 0;
  for (const auto& [name, variable] : detail::all_parameters(models.objective, *models.model)) {
    const bool frozen = !variable.requires_grad(), is_own = own.contains(variable);
    const int64_t bytes = variable.numel() * size_of(variable.dtype());
    (is_own ? plan.parameters : plan.companion_parameters) += variable.numel();
    plan.trained += frozen ? 0 : variable.numel();
    saved_bytes += is_own && !(plan.lora && frozen) ? bytes : 0;
    // LoRA's base is outside the optimizer, unless that shards it.
    if (plan.lora && sharding.zero < 3 && frozen && is_own) {
      base_bytes += bytes;
    } else {
      held.push_back({name, variable});
    }
  }
  std::vector<optim::Rule> rules = {update_rule(plan.job)};
  for (const optim::ParameterGroup& group : groups) {
    if (group.rule) rules.push_back(*group.rule);
  }
  const dist::Layout layout(optim::parameter_specs(held, recipe, groups), plan.ranks(),
                            dist::kDefaultBucketElements, sharding.zero > 1);
  const optim::Footprint memory = optim::footprint(layout, recipe, rules, sharding, plan.device);
  plan.state = memory.device;
  plan.state.weights += base_bytes;
  plan.activations = 0;
  plan.buffers = memory.buffers;
  plan.workspace = plan.device.is_cuda() ? kGemmWorkspaceBytes : 0;
  plan.host = memory.host.total();
  plan.saving = ceil_div(saved_bytes, plan.ranks()) + memory.device.master + memory.device.moments +
                memory.host.master + memory.host.moments;
  return plan;
}

PassCost measure_pass(const MemoryPlan& plan) {
  const int64_t micro_batch = plan.micro_batch(), seq_len = plan.seq_len();
  WG_REQUIRE(micro_batch > 0 && seq_len > 0 && double(micro_batch) * double(seq_len) <= 0x1p40,
             "a micro-batch needs from 1 to 2^40 tokens, got {} sequences of {}", micro_batch, seq_len);
  const int64_t rows = std::clamp<int64_t>(kMostTracedTokens / seq_len, 1, micro_batch);

  const wg::detail::ScopeExit restore([was = deterministic()] { set_deterministic(was); });
  if (plan.job.deterministic) set_deterministic(true);
  const ShapesOnly shapes(plan.device);
  const GradScope recording(true);
  const JobModels models = planned_models(plan).first;
  if (plan.recipe().products == optim::Products::fp8) nn::use_fp8(*models.model);
  int64_t state = 0;
  for (const auto& [name, parameter] : detail::all_parameters(models.objective, *models.model)) {
    state += parameter.value().nbytes();
    if (!parameter.requires_grad()) continue;
    const Tensor gradient = Tensor::empty(parameter.shape(), parameter.grad_dtype());
    parameter.bind_grad(gradient);
    state += gradient.nbytes();
  }

  ShapesOnly::Counts& counts = shapes.counts();
  counts.peak_bytes = counts.live_bytes;
  counts.flops = 0;
  const RandomScope of_the_pass({});
  const data::Batch batch = data::empty_batch(planned_layout(plan, models), rows);
  const Variable loss = detail::sum_of(models.objective, batch);
  if (loss.requires_grad()) loss.backward();
  PassCost cost{.kept_bytes = counts.live_bytes - state,
                .flops_per_token = counts.flops / double(batch.inputs.numel()),
                .draws_random_numbers = wg::detail::modes().random.draws > 0};
  if (const auto& [head_dim, scratch, flops] = counts.fallback; head_dim > 0)
    cost.fallback = {head_dim, scratch, flops / counts.flops};
  // A model may take more in validation, as one does that drops tokens only in training.
  const NoGrad no_grad;
  models.model->eval();
  models.objective.sum(batch);
  const double bytes = double(counts.peak_bytes - state) * (double(micro_batch) / double(rows));
  cost.activation_bytes = static_cast<int64_t>(std::min(bytes, 0x1p62));
  return cost;
}

int64_t measure_activations(const MemoryPlan& plan) { return activations_of(plan, measure_pass(plan)); }

MemoryPlan measured(MemoryPlan plan) {
  plan = measured_state(std::move(plan));
  const PassCost cost = measure_pass(plan);
  plan.activations = activations_of(plan, cost);
  plan.fallback = cost.fallback;
  return plan;
}

int64_t choose_micro_batch(MemoryPlan plan, int64_t examples, int64_t memory) {
  const int64_t ample = (plan.device.is_cuda() ? kAmpleGpuTokens : kAmpleCpuTokens) / plan.seq_len();
  const auto room = static_cast<int64_t>(kPlannedMemoryShare * double(memory)) - measured_state(plan).total();
  plan.job.micro_batch = std::clamp<int64_t>(ample, 1, examples);
  while (plan.micro_batch() > 1 && measure_activations(plan) > room)
    plan.job.micro_batch = ceil_div(plan.micro_batch(), 2);
  return ceil_div(examples, ceil_div(examples, plan.micro_batch()));
}

MemoryPlan Job::plan() const {
  const std::string device =
      machine.communicator ? to_string(machine.communicator->device()) : *machine.device;
  WG_REQUIRE(device == "auto" || device == "cpu" || device.starts_with("cuda"),
             "--device must be auto, cpu or cuda, got '{}'", device);
  const bool on_gpu = device == "auto" ? offload || cuda_device_count() > 0 : device != "cpu";
  const int ranks = machine.ranks.value_or(machine.communicator ? machine.communicator->size() : 1);
  MemoryPlan result = measured(
      outline_plan(OpenJob(*this, OpenJob::Purpose::plan), on_gpu ? Device::cuda() : Device::cpu(), ranks));
  result.may_take_gpu = device == "auto";
  return result;
}

}  // namespace wg::train
