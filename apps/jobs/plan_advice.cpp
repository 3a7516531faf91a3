// Showing a plan, and finding the settings that make it fit.
#include <map>

#include <fmt/ranges.h>

#include <widegrad/apps/jobs/plan.h>
#include <widegrad/core/format.h>

namespace wg::train {
namespace {

constexpr int64_t kAdvisedRank = 16;

std::vector<std::pair<const char*, int64_t>> plan_rows(const MemoryPlan& plan) {
  return {{"weights", plan.state.weights}, {"gradients", plan.state.grads},
          {"master", plan.state.master},   {"moments", plan.state.moments},
          {"state", plan.state.total()},   {"activations", plan.activations},
          {"buffers", plan.buffers},       {"workspace", plan.workspace},
          {"total", plan.total()},         {"host", plan.host},
          {"saving", plan.saving}};
}

Json::Members plan_members(const MemoryPlan& plan) {
  Json::Members members = {
      {"parameters", plan.parameters},
      {"trained_parameters", plan.trained},
      {"state_bytes_per_parameter", double(plan.state.total()) / double(plan.parameters)},
      {"precision", to_string(plan.recipe())},
      {"device", plan.device.is_cuda() ? "cuda" : "cpu"},
      {"ranks", plan.ranks()},
      {"zero", *plan.job.zero},
      {"offload", *plan.job.offload},
      {"seq_len", plan.seq_len()},
      {"micro_batch", plan.micro_batch()}};
  for (const auto& [name, bytes] : plan_rows(plan))
    members.emplace_back(fmt::format("{}_bytes", name), bytes);
  std::vector<Json> groups;
  groups.reserve(plan.groups.size());
  for (const auto& [group, tensors, parameters] : plan.groups)
    groups.push_back(
        Json::object({{"group", to_string(group)}, {"tensors", tensors}, {"parameters", parameters}}));
  if (!groups.empty()) members.emplace_back("groups", groups);
  if (const auto& [head_dim, bytes, added] = plan.fallback; head_dim > 0) {
    members.emplace_back(
        "attention_fallback",
        Json::object({{"head_dim", head_dim}, {"scratch_bytes", bytes}, {"added_arithmetic", added}}));
  }
  return members;
}

/// With the same results. Its activations are left out.
std::optional<MemoryPlan> plan_that_fits(const MemoryPlan& now, int64_t memory, bool may_offload) {
  std::map<std::tuple<int64_t, Recompute, bool>, int64_t> activations;
  // The outer loops cost more speed than the inner ones.
  for (const bool offload : {false, true}) {
    for (const Recompute recompute : {Recompute::none, Recompute::activations, Recompute::blocks}) {
      if (offload < now.job.offload || offload > (may_offload || now.job.offload) ||
          recompute < now.job.recompute)
        continue;
      for (int zero = now.job.zero; zero <= 3; ++zero) {
        MemoryPlan other = now;
        other.job.zero = zero;
        other.job.offload = offload;
        other.job.recompute = recompute;
        other = measured_state(other);
        const int64_t room = memory - other.total();
        for (; room > 0; other.job.micro_batch = ceil_div(other.micro_batch(), 2)) {
          const auto [entry, fresh] = activations.try_emplace({other.micro_batch(), recompute, zero == 3});
          if (fresh) entry->second = measure_activations(other);
          if (entry->second <= room) return other;
          if (other.micro_batch() == 1) break;
        }
      }
    }
  }
  if (!may_offload || !now.may_take_gpu || now.device.is_cuda()) return {};
  MemoryPlan on_gpu = now;
  on_gpu.device = Device::cuda();  // which can offload
  return plan_that_fits(on_gpu, memory, true);
}

/// The plans that fit, from the least change on. If none does with the same results and no offloading, they
/// are with the lean recipe, with LoRA, and with offloading.
std::vector<MemoryPlan> ways_to_fit(const MemoryPlan& now, int64_t memory) {
  if (std::optional<MemoryPlan> same = plan_that_fits(now, memory, false)) return {*same};
  std::vector<MemoryPlan> ways;
  const auto consider = [&](const MemoryPlan& plan, bool may_offload) {
    if (std::optional<MemoryPlan> way = plan_that_fits(plan, memory, may_offload)) ways.push_back(*way);
  };
  MemoryPlan lean = now, adapted = now;
  lean.job.precision = optim::parse_recipe("bf16-lean");
  adapted.lora = {.rank = kAdvisedRank};
  try {
    consider(lean, false);
    if (!now.lora && now.job.groups.empty()) consider(adapted, false);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
    // This model cannot be trained that way.
  }
  consider(now, true);
  return ways;
}

/// The flags that turn `now` into `other`, which differs from it at most as ways_to_fit() lets it.
std::string changed_flags(const MemoryPlan& now, const MemoryPlan& other) {
  std::vector<std::string> flags;
  if (other.recipe() != now.recipe()) flags.push_back(fmt::format("--precision {}", other.recipe()));
  if (other.lora && !now.lora) flags.push_back(fmt::format("--lora-rank {}", other.lora->rank));
  if (other.micro_batch() != now.micro_batch())
    flags.push_back(fmt::format("--micro-batch {}", other.micro_batch()));
  if (other.job.zero != now.job.zero) flags.push_back(fmt::format("--zero {}", *other.job.zero));
  if (other.job.recompute != now.job.recompute)
    flags.emplace_back(other.job.recompute == Recompute::blocks ? "--recompute" : "--recompute activations");
  if (other.job.offload != now.job.offload) flags.emplace_back("--offload");
  if (other.device != now.device && !other.job.offload) flags.emplace_back("--device cuda");
  return fmt::to_string(fmt::join(flags, " "));
}

/// The first of them that trains what `now` does, as far as the job has said how.
std::optional<std::string> suggested_flags(const MemoryPlan& now, const std::vector<MemoryPlan>& ways) {
  for (const MemoryPlan& way : ways) {
    const bool same_recipe = way.recipe() == now.recipe() || !now.job.precision;
    if (same_recipe && way.lora.has_value() == now.lora.has_value()) return changed_flags(now, way);
  }
  return {};
}

std::string what_to_try(const MemoryPlan& plan) {
  std::string text = "What to try, with the total per rank that each gives:\n";
  const auto suggest = [&](const std::string& flags, auto change) {
    MemoryPlan other = plan;
    change(other.job);
    const int64_t total = measured(other).total();
    if (total < plan.total()) text += fmt::format("  {:<32}{:>12}\n", flags, format_bytes(total));
  };
  const int64_t fewer = ceil_div(plan.micro_batch(), 2), shorter = ceil_div(plan.seq_len(), 2);
  suggest(fmt::format("--micro-batch {}", fewer), [&](Job& job) { job.micro_batch = fewer; });
  for (int zero = plan.job.zero + 1; zero <= 3; ++zero)
    suggest(fmt::format("--zero {}", zero), [&](Job& job) { job.zero = zero; });
  if (plan.job.recompute == Recompute::none)
    suggest("--recompute activations", [](Job& job) { job.recompute = Recompute::activations; });
  suggest("--recompute", [](Job& job) { job.recompute = Recompute::blocks; });
  suggest("--offload", [](Job& job) { job.offload = true; });
  suggest(fmt::format("--seq-len {}", shorter), [&](Job& job) { job.seq_len = shorter; });
  if (plan.device.is_cuda())
    suggest(fmt::format("--ranks {}", 2 * plan.ranks()),
            [&](Job& job) { job.machine.ranks = 2 * plan.ranks(); });
  const bool has_fp16 = std::ranges::any_of(plan.job.groups, [](const Group& group) {
    return group.grad_dtype == DType::fp16 || group.param_dtype == DType::fp16;
  });
  for (const char* name : {"bf16-split", "bf16-stochastic", "bf16-kahan", "bf16-lean"}) {
    if (!has_fp16)
      suggest(fmt::format("--precision {}", name),
              [&](Job& job) { job.precision = optim::parse_recipe(name); });
  }
  return text + "  a smaller --model";
}

}  // namespace

std::string to_string(const MemoryPlan& plan) {
  const Job& job = plan.job;
  std::string text = fmt::format(
      "{} parameters{}{} in {}, on {}{}{}; micro-batch of {} x {} tokens{}\n\n{:<14}{:>14}{:>18}\n",
      format_count(plan.parameters),
      plan.trained < plan.parameters ? fmt::format(", {} of them trained,", format_count(plan.trained)) : "",
      job.companions.empty() ? ""
                             : fmt::format(" and {} of companions", format_count(plan.companion_parameters)),
      plan.recipe(), format_count(plan.ranks(), plan.device.is_cuda() ? "GPU rank" : "CPU rank"),
      job.zero > 1 ? fmt::format(", ZeRO-{}", *job.zero) : "", plan.host > 0 ? ", offloaded" : "",
      plan.micro_batch(), plan.seq_len(),
      job.recompute == Recompute::blocks        ? ", recomputed"
      : job.recompute == Recompute::activations ? ", activations recomputed"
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
  if (!plan.groups.empty()) text += '\n';
  for (const GroupSize& size : plan.groups) text += to_string(size) + "\n";
  if (const auto& [head_dim, bytes, added] = plan.fallback; head_dim > 0) {
    text += fmt::format(
        "\ncuDNN has no backward pass for heads of {}{}. The fallback, plain attention, adds {:.1f}% to a "
        "step's arithmetic and takes {} of scratch memory, which the activations allow for.\n",
        head_dim, head_dim % 8 == 0 && head_dim <= 256 ? " on most cards but Hopper" : "", 100 * added,
        format_bytes(bytes));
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
  members.emplace_back("fits", plan.total() <= memory);
  const std::vector<MemoryPlan> ways = ways_to_fit(plan, memory);
  members.emplace_back("suggestion", suggested_flags(plan, ways));
  std::vector<std::string> flags(ways.size());
  std::ranges::transform(ways, flags.begin(),
                         [&](const MemoryPlan& way) { return changed_flags(plan, way); });
  members.emplace_back("ways_to_fit", flags);
  return Json::object(members).line();
}

std::optional<std::string> flags_that_fit(const MemoryPlan& plan, int64_t memory) {
  return suggested_flags(plan, ways_to_fit(plan, memory));
}

std::string memory_advice(const MemoryPlan& plan, int64_t memory) {
  std::string text = to_string(plan) + "\n" + what_to_try(plan);
  for (const MemoryPlan& way : ways_to_fit(plan, memory)) {
    const std::string flags = changed_flags(plan, way);
    if (flags.empty()) continue;
    text += fmt::format("\n\nIt fits in {} with: {}", format_bytes(memory), flags);
    if (way.recipe() != plan.recipe()) text += "\nThat keeps fp32 gradients, and has moments in 8 bits.";
    if (way.lora && !plan.lora) text += "\nThat trains an adapter, and is for tuning a trained model.";
    if (way.host > 0) text += fmt::format("\nThat pins {} of host memory per rank.", format_bytes(way.host));
  }
  return text;
}

}  // namespace wg::train
