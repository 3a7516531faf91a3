#include <algorithm>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <widegrad/apps/jobs/rules.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/core/format.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/lora.h>
#include <widegrad/optim/muon.h>
#include <widegrad/optim/sgd.h>

namespace wg::train {
namespace {

double momentum_of(const Job& job, OptimizerKind kind) {
  return job.momentum.value_or(kind == OptimizerKind::muon ? optim::MuonOptions().momentum : 0.9);
}

optim::Rule rule_of_kind(const Job& job, OptimizerKind kind) {
  if (kind == OptimizerKind::muon) return optim::muon({.momentum = momentum_of(job, kind)});
  if (kind == OptimizerKind::sgd) return optim::sgd({.momentum = momentum_of(job, kind)});
  return optim::adamw({.beta1 = job.beta1, .beta2 = job.beta2});
}

OptimizerKind usual_kind(const Job& job) {
  return job.optimizer == OptimizerKind::muon ? OptimizerKind::adamw : *job.optimizer;
}

/// The parameters that groups may speak of. LoRA's base is not among them.
std::vector<NamedParameter> groupable(const nn::LanguageModel& model) {
  std::vector<NamedParameter> all = model.parameters();
  if (nn::has_lora(model))
    std::erase_if(all, [](const NamedParameter& each) { return !each.variable.requires_grad(); });
  return all;
}

bool group_matches(const Group& group, const std::string& name) {
  return group.pattern == name || fnmatch(group.pattern.c_str(), name.c_str(), 0) == 0;
}

void require_usable_groups(const Job& job, const nn::LanguageModel& model) {
  for (const auto& [group, tensors, parameters] : group_sizes(job, model)) {
    const std::string text = to_string(parse_group(to_string(group)));  // which checks its values
    const std::vector<NamedParameter> all = groupable(model);
    WG_REQUIRE(tensors > 0,
               "--group '{}': matches no {}. A pattern is for a whole name, such as '{}', and a tied "
               "parameter has only its first name",
               excerpt(text), nn::has_lora(model) ? "parameter of the adapter" : "parameter",
               all.at(all.size() / 2).name);
    WG_REQUIRE(!group.frozen || !nn::has_lora(model),
               "--group '{}': no part of an adapter can be frozen; choose its parts with --lora-targets",
               excerpt(text));
  }
}

Group settings_of(const Job& job, const std::string& name) {
  Group sum;
  const auto take = [](auto& setting, const auto& later) { setting = later ? later : setting; };
  for (const Group& group : job.groups) {
    if (!group_matches(group, name)) continue;
    take(sum.frozen, group.frozen);
    take(sum.lr_scale, group.lr_scale);
    take(sum.weight_decay, group.weight_decay);
    take(sum.optimizer, group.optimizer);
    take(sum.grad_dtype, group.grad_dtype);
    take(sum.param_dtype, group.param_dtype);
  }
  return sum;
}

}  // namespace

optim::Rule update_rule(const Job& job) { return rule_of_kind(job, usual_kind(job)); }

Facts rule_settings(const Job& job) {
  std::vector<OptimizerKind> kinds = {job.optimizer, usual_kind(job)};
  std::vector<std::string> texts;
  for (const Group& group : job.groups) {
    if (group.optimizer) kinds.push_back(*group.optimizer);
    texts.push_back(to_string(group));
  }
  Facts facts;
  for (const OptimizerKind kind : kinds) {
    rule_of_kind(job, kind);
    if (kind == OptimizerKind::adamw) {
      facts.insert({{"beta1", fmt::to_string(*job.beta1)}, {"beta2", fmt::to_string(*job.beta2)}});
    } else {
      facts.emplace("momentum", fmt::to_string(momentum_of(job, kind)));
    }
  }
  if (!texts.empty()) facts["group"] = fmt::to_string(fmt::join(texts, " "));
  return facts;
}

std::vector<optim::ParameterGroup> apply_groups(const Job& job, const nn::LanguageModel& model) {
  require_usable_groups(job, model);
  const wg::detail::VariableSet matrices(
      job.optimizer == OptimizerKind::muon ? model.hidden_matrices() : std::vector<NamedParameter>());
  std::map<std::tuple<OptimizerKind, double, std::optional<double>>, std::vector<NamedParameter>> members;
  bool trains = false, has_muon = false;
  for (const auto& [name, variable] : groupable(model)) {
    const Group own = settings_of(job, name);
    if (own.param_dtype) variable.keep_dtype(own.param_dtype);
    if (own.frozen) variable.set_requires_grad(false);
    if (!variable.requires_grad()) continue;
    if (own.grad_dtype) variable.set_grad_dtype(*own.grad_dtype);
    const OptimizerKind kind =
        own.optimizer.value_or(matrices.contains(variable) ? OptimizerKind::muon : usual_kind(job));
    WG_REQUIRE(kind != OptimizerKind::muon || variable.rank() >= 2,
               "--group: Muon is for matrices, and '{}' has shape {}; match only matrices, or give it "
               "optimizer=adamw in a later group",
               name, variable.shape());
    trains = true;
    has_muon = has_muon || kind == OptimizerKind::muon || matrices.contains(variable);
    members[{kind, own.lr_scale.value_or(1), own.weight_decay}].push_back({name, variable});
  }
  WG_REQUIRE(trains || job.groups.empty(), "--group: every parameter is frozen, so nothing is left to train");
  WG_REQUIRE(has_muon || job.optimizer != OptimizerKind::muon,
             "--optimizer muon: the model trains no matrix but its embeddings and head");

  members.erase({usual_kind(job), 1, {}});
  std::vector<optim::ParameterGroup> groups;
  for (auto& [settings, parameters] : members) {
    const auto& [kind, lr_scale, weight_decay] = settings;
    groups.push_back({std::move(parameters), lr_scale, weight_decay});
    if (kind != usual_kind(job)) groups.back().rule = rule_of_kind(job, kind);
  }
  return groups;
}

std::vector<GroupSize> group_sizes(const Job& job, const nn::LanguageModel& model) {
  std::vector<GroupSize> sizes;
  for (const Group& group : job.groups) {
    GroupSize& size = sizes.emplace_back(GroupSize{group});
    for (const auto& [name, variable] : groupable(model)) {
      if (!group_matches(group, name)) continue;
      ++size.tensors;
      size.parameters += variable.numel();
    }
  }
  return sizes;
}

std::string to_string(const GroupSize& size) {
  return fmt::format("group {}: {} in {}", printable(to_string(size.group)),
                     format_count(size.parameters, "parameter"), format_count(size.tensors, "tensor"));
}

}  // namespace wg::train
