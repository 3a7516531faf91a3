#include <algorithm>
#include <sstream>

#include <fmt/ranges.h>

#include <widegrad/apps/jobs/lora_choice.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/peft.h>

namespace wg::train {
namespace {

/// The shortest names for the sites that `targets` choose. A target may be a list with commas.
std::vector<std::string> chosen_targets(const std::vector<std::string>& targets, const nn::ModelSpec& spec) {
  const std::vector<nn::LoraSite> sites = nn::peft_sites(spec);
  std::vector<std::string> names;
  for (const std::string& target : targets) {
    std::istringstream list(target);
    for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  }
  if (names == std::vector<std::string>{"all-linear"}) names.clear();
  // As in PEFT, these two together also name the experts, which have them in one stack.
  const auto has_site = [&](const char* end) {
    return std::ranges::any_of(sites, [&](const nn::LoraSite& site) { return site.name.ends_with(end); });
  };
  if (std::ranges::count(names, "gate_proj") > 0 && std::ranges::count(names, "up_proj") > 0 &&
      has_site("experts.gate_up_proj")) {
    if (!has_site(".gate_proj"))
      std::erase_if(names, [](const std::string& name) { return name == "gate_proj" || name == "up_proj"; });
    names.emplace_back("gate_up_proj");
  }
  return nn::targets_for(nn::select_sites(sites, names), sites);
}

}  // namespace

void apply_lora(const LoraChoice& choice, ModelSource& source) {
  const auto& [rank, alpha, dropout, targets, embeddings] = choice;
  if (!source.lora && !rank) {
    WG_REQUIRE(!alpha && !dropout && targets.empty() && !embeddings,
               "the --lora flags need --lora-rank, or an --adapter to go on from");
    return;
  }
  WG_REQUIRE(dropout.value_or(0) < 1, "--lora-dropout must be below 1, got {}", *dropout);
  const std::vector<std::string> chosen = chosen_targets(targets, source.spec);
  if (!source.lora)
    source.lora = {{.rank = *rank, .alpha = alpha.value_or(2 * double(*rank)), .targets = chosen}};

  nn::LoraConfig& config = source.lora->config;
  const auto require_same = [](bool same, const char* flag, const std::string& own) {
    WG_REQUIRE(same,
               "the adapter has {} {}; leave the flag out, or merge the adapter with `widegrad export` and "
               "train a new one on that",
               flag, excerpt(own));
  };
  require_same(rank.value_or(config.rank) == config.rank, "--lora-rank", fmt::to_string(config.rank));
  require_same(alpha.value_or(config.alpha) == config.alpha, "--lora-alpha", fmt::to_string(config.alpha));
  require_same(targets.empty() || chosen == config.targets, "--lora-targets",
               fmt::to_string(fmt::join(config.targets, " ")));
  config.dropout = dropout.value_or(config.dropout);
  if (embeddings) source.train_token_tables();
}

}  // namespace wg::train
