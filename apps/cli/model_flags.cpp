#include <sstream>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/jobs/lora_run.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/peft.h>

namespace wg::cli {

void AdapterFlags::declare(Flags& flags) {
  flags.add("--adapter DIR", adapter, "A PEFT LoRA adapter for the model");
  flags.add("--base DIR", base, "Where the base of a LoRA run is now, if it has moved");
}

void AdapterFlags::apply(train::ModelSource& source) const {
  if (base) {
    WG_REQUIRE(source.is_lora_run() && !train::detail::base_seed(*source.checkpoint),
               "--base is for a model that is a LoRA run on stored weights; leave it out");
    source.base_folder = *base;
  }
  if (adapter) source.use_adapter(*adapter);
}

void ModelFlags::declare(Flags& flags) {
  flags.add("--model DIR|RUN", folder, "A Hugging Face folder or a run")->required();
  adapter.declare(flags);
}

train::ModelSource ModelFlags::open() const {
  train::ModelSource source = train::ModelSource::open_trained(folder);
  adapter.apply(source);
  return source;
}

void LoraFlags::declare(Flags& flags) {
  flags.add("--lora-rank N", rank, "Freeze the model, and train a LoRA adapter of this rank",
            between(1, nn::LoraConfig::kMaxRank));
  flags.add("--lora-alpha X", alpha, "The adapter's scale times its rank (default: twice the rank)",
            between(1e-6, 1e9));
  flags.add("--lora-dropout X", dropout, "On the adapter's inputs (default: 0)", between(0, 1));
  flags.add("--lora-targets NAME...", targets, "PEFT's names, such as q_proj (default: all projections)");
  flags.add("--lora-embeddings", embeddings, "With LoRA, train the token embedding and the head in full");
  adapter.declare(flags);
}

void LoraFlags::apply(train::ModelSource& source) const {
  adapter.apply(source);
  if (!source.lora && !rank) {
    WG_REQUIRE(!alpha && !dropout && targets.empty() && !embeddings,
               "the --lora flags need --lora-rank, or an --adapter to go on from");
    return;
  }
  WG_REQUIRE(dropout.value_or(0) < 1, "--lora-dropout must be below 1, got {}", *dropout);
  const std::vector<nn::LoraSite> sites = nn::peft_sites(source.spec);
  std::vector<std::string> names;
  for (const std::string& target : targets) {
    std::istringstream list(target);
    for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  }
  if (names == std::vector<std::string>{"all-linear"}) names.clear();
  const auto chosen = nn::targets_for(nn::select_sites(sites, names), sites);
  if (!source.lora) {
    source.lora = {{.rank = *rank, .alpha = alpha.value_or(2 * double(*rank)), .targets = chosen}};
  }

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

}  // namespace wg::cli
