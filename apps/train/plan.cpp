#include <algorithm>

#include <widegrad/apps/train/plan.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/format.h>
#include <widegrad/core/json.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/nn/cost.h>
#include <widegrad/nn/peft.h>

namespace wg::train {
namespace {

/// Tokens in a micro-batch, beyond which matrix products get no faster.
constexpr int64_t kAmpleCpuTokens = 4096, kAmpleGpuTokens = 65536;
/// The share of memory to plan for. The rest is for libraries' workspaces and the allocator's cache.
constexpr double kPlannedMemoryShare = 0.75;

std::vector<NamedParameter> planned_parameters(const PlanRequest& request) {
  const ShapesOnly shapes;
  const RandomScope unseen({});
  const std::unique_ptr<nn::LanguageModel> model = request.model.outline();
  if (request.lora) nn::add_lora(*model, *request.lora, nn::peft_sites(request.model));
  return model->parameters();
}

int64_t planned_activations(const PlanRequest& request) {
  return nn::measure_cost(request.model,
                          {request.micro_batch, request.seq_len, request.recipe.param_dtype, request.device,
                           request.recompute, 0, request.lora ? &*request.lora : nullptr,
                           request.recipe.products == optim::Products::fp8})
      .activation_bytes;
}

std::vector<std::pair<const char*, int64_t>> plan_rows(const MemoryPlan& plan) {
  return {{"weights", plan.state.weights}, {"gradients", plan.state.grads}, {"master", plan.state.master},
          {"moments", plan.state.moments}, {"state", plan.state.total()},   {"activations", plan.activations},
          {"total", plan.total()}};
}

}  // namespace

MemoryPlan plan_memory(const PlanRequest& request) {
  request.recipe.validate();
  std::vector<dist::ParameterSpec> specs;
  int64_t trained = 0, base = 0;  // LoRA's base is outside the optimizer
  for (const auto& [name, variable] : planned_parameters(request)) {
    if (variable.requires_grad()) {
      trained += variable.numel();
    } else if (request.lora) {
      base += variable.numel();
      continue;
    }
    const DType grad_dtype =
        variable.has_own_grad_dtype() ? variable.grad_dtype() : request.recipe.grad_dtype;
    specs.push_back({name, variable.shape(), grad_dtype, !variable.requires_grad()});
  }
  const dist::Layout layout(std::move(specs), request.ranks);
  optim::StateBytes state = optim::state_bytes(layout, request.recipe, request.moments);
  state.weights += base * size_of(request.recipe.param_dtype);
  return {request, base + layout.elements(), state, planned_activations(request), trained};
}

std::string to_string(const MemoryPlan& plan) {
  const PlanRequest& request = plan.request;
  std::string text = fmt::format(
      "{} parameters{} in {}, on {}; micro-batch of {} x {} tokens{}\n\n{:<14}{:>14}{:>18}\n",
      format_count(plan.parameters),
      request.lora ? fmt::format(", {} of them trained,", format_count(plan.trained)) : "", request.recipe,
      format_count(request.ranks, request.device.is_cuda() ? "GPU rank" : "CPU rank"), request.micro_batch,
      request.seq_len, request.recompute ? ", recomputed" : "", "", "per rank", "bytes/parameter");
  for (const auto& [name, bytes] : plan_rows(plan)) {
    const std::string_view label = name;
    const bool part_of_state = label != "state" && label != "activations" && label != "total";
    text += fmt::format("{:<14}{:>14}{:>18.2f}\n", (part_of_state ? "  " : "") + std::string(label),
                        format_bytes(bytes), double(bytes) / double(plan.parameters));
  }
  return text;
}

std::string to_json(const MemoryPlan& plan) {
  const PlanRequest& request = plan.request;
  Json::Members members = {
      {"parameters", plan.parameters},
      {"trained_parameters", plan.trained},
      {"state_bytes_per_parameter", double(plan.state.total()) / double(plan.parameters)},
      {"precision", to_string(request.recipe)},
      {"ranks", request.ranks},
      {"seq_len", request.seq_len},
      {"micro_batch", request.micro_batch}};
  for (const auto& [name, bytes] : plan_rows(plan))
    members.emplace_back(fmt::format("{}_bytes", name), bytes);
  return Json::object(members).line();
}

std::string memory_advice(const MemoryPlan& plan) {
  std::string text = to_string(plan) + "\nWhat to try, with the total per rank that each gives:\n";
  const auto suggest = [&](const std::string& flags, auto change) {
    PlanRequest other = plan.request;
    change(other);
    const int64_t total = plan_memory(other).total();
    if (total < plan.total()) text += fmt::format("  {:<32}{:>12}\n", flags, format_bytes(total));
  };
  const PlanRequest& now = plan.request;
  const int64_t fewer = ceil_div(now.micro_batch, 2), shorter = ceil_div(now.seq_len, 2);
  suggest(fmt::format("--micro-batch {}", fewer), [&](PlanRequest& r) { r.micro_batch = fewer; });
  suggest("--recompute", [](PlanRequest& r) { r.recompute = true; });
  suggest(fmt::format("--seq-len {}", shorter), [&](PlanRequest& r) { r.seq_len = shorter; });
  if (now.device.is_cuda())
    suggest(fmt::format("--ranks {}", 2 * now.ranks), [](PlanRequest& r) { r.ranks *= 2; });
  for (const char* name : {"bf16-split", "bf16-stochastic", "bf16-kahan"}) {
    suggest(fmt::format("--precision {}", name),
            [&](PlanRequest& r) { r.recipe = optim::parse_recipe(name); });
  }
  return text + "  a smaller --model";
}

void require_fits(const MemoryPlan& plan, int64_t memory) {
  WG_REQUIRE(plan.total() <= memory, "this run needs {} of memory per rank, and {} has {}\n\n{}",
             format_bytes(plan.total()), plan.request.device, format_bytes(memory), memory_advice(plan));
}

int64_t choose_micro_batch(PlanRequest request, int64_t examples, int64_t memory) {
  const int64_t ample = (request.device.is_cuda() ? kAmpleGpuTokens : kAmpleCpuTokens) / request.seq_len;
  request.micro_batch = std::clamp<int64_t>(ample, 1, examples);
  const auto room =
      static_cast<int64_t>(kPlannedMemoryShare * double(memory)) - plan_memory(request).state.total();
  while (request.micro_batch > 1 && planned_activations(request) > room) {
    request.micro_batch = ceil_div(request.micro_batch, 2);
  }
  return ceil_div(examples, ceil_div(examples, request.micro_batch));
}

}  // namespace wg::train
