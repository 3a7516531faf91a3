#include <algorithm>
#include <map>

#include <fmt/ranges.h>

#include <widegrad/apps/jobs/plan.h>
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

/// The most that cuBLASLt is offered.
constexpr int64_t kGemmWorkspaceBytes = 32 << 20;

/// Rule 1 is the one for matrices.
std::vector<dist::ParameterSpec> planned_parameters(const PlanRequest& request) {
  const ShapesOnly shapes;
  const RandomScope unseen({});
  const std::unique_ptr<nn::LanguageModel> model = request.model.outline();
  if (request.lora) nn::add_lora(*model, *request.lora, nn::peft_sites(request.model));
  const std::vector<NamedParameter> matrices =
      request.matrix_rule ? model->hidden_matrices() : std::vector<NamedParameter>();
  std::vector<dist::ParameterSpec> specs;
  for (const auto& [name, variable] : model->parameters()) {
    const DType grad_dtype =
        variable.has_own_grad_dtype() ? variable.grad_dtype() : request.recipe.grad_dtype;
    const bool is_matrix = std::ranges::count(matrices, name, &NamedParameter::name) > 0;
    specs.push_back({name, variable.shape(), grad_dtype, !variable.requires_grad(), is_matrix ? 1U : 0U});
  }
  return specs;
}

int64_t planned_activations(const PlanRequest& request) {
  const bool fp8 = request.recipe.products == optim::Products::fp8;
  const nn::Cost cost = nn::measure_cost(
      request.model,
      {request.micro_batch, request.seq_len, request.recipe.param_dtype, request.device, request.recompute, 0,
       request.lora ? &*request.lora : nullptr, fp8, request.recompute_activations});
  // Sharded weights are quantized at each use.
  return cost.activation_bytes - (fp8 && request.sharding.zero == 3 ? cost.kept_bytes : 0);
}

std::vector<std::pair<const char*, int64_t>> plan_rows(const MemoryPlan& plan) {
  return {{"weights", plan.state.weights}, {"gradients", plan.state.grads},
          {"master", plan.state.master},   {"moments", plan.state.moments},
          {"state", plan.state.total()},   {"activations", plan.activations},
          {"buffers", plan.buffers},       {"workspace", plan.workspace},
          {"total", plan.total()},         {"host", plan.host}};
}

/// All of a plan but its activations.
MemoryPlan plan_state(const PlanRequest& request) {
  request.recipe.validate();
  MemoryPlan plan{request};
  std::vector<dist::ParameterSpec> specs = planned_parameters(request);
  for (const dist::ParameterSpec& spec : specs) {
    plan.parameters += spec.shape.numel();
    plan.trained += spec.frozen ? 0 : spec.shape.numel();
  }
  // LoRA's base is outside the optimizer, unless that shards it.
  if (request.lora && request.sharding.zero < 3)
    std::erase_if(specs, std::mem_fn(&dist::ParameterSpec::frozen));
  const dist::Layout layout(std::move(specs), request.ranks, dist::kDefaultBucketElements,
                            request.sharding.zero > 1);
  const optim::Footprint memory = optim::footprint(
      layout, request.recipe,
      {{.moments = std::vector<std::string>(request.moments)}, request.matrix_rule.value_or(optim::Rule())},
      request.sharding, request.device);
  plan.state = memory.device;
  plan.state.weights += (plan.parameters - layout.elements()) * size_of(request.recipe.param_dtype);
  plan.buffers = memory.buffers;
  plan.workspace = request.device.is_cuda() ? kGemmWorkspaceBytes : 0;
  plan.host = memory.host.total();
  return plan;
}

Json::Members plan_members(const MemoryPlan& plan) {
  const PlanRequest& request = plan.request;
  Json::Members members = {
      {"parameters", plan.parameters},
      {"trained_parameters", plan.trained},
      {"state_bytes_per_parameter", double(plan.state.total()) / double(plan.parameters)},
      {"precision", to_string(request.recipe)},
      {"device", request.device.is_cuda() ? "cuda" : "cpu"},
      {"ranks", request.ranks},
      {"zero", request.sharding.zero},
      {"offload", request.sharding.offload},
      {"seq_len", request.seq_len},
      {"micro_batch", request.micro_batch}};
  for (const auto& [name, bytes] : plan_rows(plan))
    members.emplace_back(fmt::format("{}_bytes", name), bytes);
  return members;
}

/// In the order of the time that they take.
enum class RecomputeLevel { none, activations, blocks };

RecomputeLevel recompute_level(const PlanRequest& request) {
  return request.recompute               ? RecomputeLevel::blocks
         : request.recompute_activations ? RecomputeLevel::activations
                                         : RecomputeLevel::none;
}

std::optional<PlanRequest> request_that_fits(const PlanRequest& now, int64_t memory) {
  std::map<std::tuple<int64_t, RecomputeLevel, bool>, int64_t> activations;
  // The outer loops cost more speed than the inner ones.
  for (const bool offload : {false, true}) {
    for (const RecomputeLevel recompute :
         {RecomputeLevel::none, RecomputeLevel::activations, RecomputeLevel::blocks}) {
      if (offload < now.sharding.offload || recompute < recompute_level(now)) continue;
      for (int zero = now.sharding.zero; zero <= 3; ++zero) {
        PlanRequest other = now;
        other.sharding = {zero, offload};
        other.recompute = recompute == RecomputeLevel::blocks;
        other.recompute_activations = recompute == RecomputeLevel::activations;
        const int64_t room = memory - plan_state(other).total();
        for (; room > 0; other.micro_batch = ceil_div(other.micro_batch, 2)) {
          const auto [entry, fresh] = activations.try_emplace({other.micro_batch, recompute, zero == 3});
          if (fresh) entry->second = planned_activations(other);
          if (entry->second <= room) return other;
          if (other.micro_batch == 1) break;
        }
      }
    }
  }
  return {};
}

/// The flags that turn `now` into `other`, which differs from it at most as request_that_fits() lets it.
std::string changed_flags(const PlanRequest& now, const PlanRequest& other) {
  std::vector<std::string> flags;
  if (other.micro_batch != now.micro_batch)
    flags.push_back(fmt::format("--micro-batch {}", other.micro_batch));
  if (other.sharding.zero != now.sharding.zero)
    flags.push_back(fmt::format("--zero {}", other.sharding.zero));
  if (recompute_level(other) != recompute_level(now))
    flags.emplace_back(other.recompute ? "--recompute" : "--recompute activations");
  if (other.sharding.offload != now.sharding.offload) flags.emplace_back("--offload");
  return fmt::to_string(fmt::join(flags, " "));
}

}  // namespace

MemoryPlan plan_memory(const PlanRequest& request) {
  MemoryPlan plan = plan_state(request);
  plan.activations = planned_activations(request);
  return plan;
}

std::string to_string(const MemoryPlan& plan) {
  const PlanRequest& request = plan.request;
  std::string text = fmt::format(
      "{} parameters{} in {}, on {}{}{}; micro-batch of {} x {} tokens{}\n\n{:<14}{:>14}{:>18}\n",
      format_count(plan.parameters),
      request.lora ? fmt::format(", {} of them trained,", format_count(plan.trained)) : "", request.recipe,
      format_count(request.ranks, request.device.is_cuda() ? "GPU rank" : "CPU rank"),
      request.sharding.zero > 1 ? fmt::format(", ZeRO-{}", request.sharding.zero) : "",
      plan.host > 0 ? ", offloaded" : "", request.micro_batch, request.seq_len,
      request.recompute               ? ", recomputed"
      : request.recompute_activations ? ", activations recomputed"
                                      : "",
      "", "per rank", "bytes/parameter");
  bool part_of_state = true;
  for (const auto& [name, bytes] : plan_rows(plan)) {
    const std::string_view label = name;
    part_of_state = part_of_state && label != "state";
    if (bytes == 0 && !part_of_state && label != "state") continue;
    text += fmt::format("{:<14}{:>14}{:>18.2f}\n", (part_of_state ? "  " : "") + std::string(label),
                        format_bytes(bytes), double(bytes) / double(plan.parameters));
  }
  return text;
}

std::string to_json(const MemoryPlan& plan) { return Json::object(plan_members(plan)).line(); }

std::string to_string(const MemoryPlan& plan, int64_t memory) {
  if (plan.total() <= memory)
    return fmt::format("{}\nIt fits in {}.\n", to_string(plan), format_bytes(memory));
  return fmt::format("It does not fit in {}.\n\n{}\n", format_bytes(memory), memory_advice(plan, memory));
}

std::string to_json(const MemoryPlan& plan, int64_t memory) {
  Json::Members members = plan_members(plan);
  const std::optional<std::string> flags = flags_that_fit(plan, memory);
  members.emplace_back("fits", plan.total() <= memory);
  members.emplace_back("suggestion", flags ? Json(*flags) : Json());
  return Json::object(members).line();
}

std::optional<std::string> flags_that_fit(const MemoryPlan& plan, int64_t memory) {
  const std::optional<PlanRequest> other = request_that_fits(plan.request, memory);
  return other ? std::optional(changed_flags(plan.request, *other)) : std::nullopt;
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
  for (int zero = now.sharding.zero + 1; zero <= 3; ++zero)
    suggest(fmt::format("--zero {}", zero), [&](PlanRequest& r) { r.sharding.zero = zero; });
  if (!now.recompute)
    suggest("--recompute activations", [](PlanRequest& r) { r.recompute_activations = true; });
  suggest("--recompute", [](PlanRequest& r) { r.recompute = true; });
  suggest("--offload", [](PlanRequest& r) { r.sharding.offload = true; });
  suggest(fmt::format("--seq-len {}", shorter), [&](PlanRequest& r) { r.seq_len = shorter; });
  if (now.device.is_cuda())
    suggest(fmt::format("--ranks {}", 2 * now.ranks), [](PlanRequest& r) { r.ranks *= 2; });
  for (const char* name : {"bf16-split", "bf16-stochastic", "bf16-kahan"}) {
    suggest(fmt::format("--precision {}", name),
            [&](PlanRequest& r) { r.recipe = optim::parse_recipe(name); });
  }
  return text + "  a smaller --model";
}

std::string memory_advice(const MemoryPlan& plan, int64_t memory) {
  const PlanRequest other = request_that_fits(plan.request, memory).value_or(plan.request);
  const std::string flags = changed_flags(plan.request, other);
  if (flags.empty()) return memory_advice(plan);
  const int64_t host = plan_state(other).host;
  return fmt::format(
      "{}\n\nIt fits in {} with: {}{}", memory_advice(plan), format_bytes(memory), flags,
      host > 0 ? fmt::format("\nThat pins {} of host memory per rank.", format_bytes(host)) : "");
}

void require_fits(const MemoryPlan& plan, int64_t memory) {
  WG_REQUIRE(plan.total() <= memory, "this run needs {} of memory per rank, and {} has {}\n\n{}",
             format_bytes(plan.total()), plan.request.device, format_bytes(memory),
             memory_advice(plan, memory));
}

int64_t choose_micro_batch(PlanRequest request, int64_t examples, int64_t memory) {
  const int64_t ample = (request.device.is_cuda() ? kAmpleGpuTokens : kAmpleCpuTokens) / request.seq_len;
  request.micro_batch = std::clamp<int64_t>(ample, 1, examples);
  const auto room = static_cast<int64_t>(kPlannedMemoryShare * double(memory)) - plan_state(request).total();
  while (request.micro_batch > 1 && planned_activations(request) > room) {
    request.micro_batch = ceil_div(request.micro_batch, 2);
  }
  return ceil_div(examples, ceil_div(examples, request.micro_batch));
}

}  // namespace wg::train
