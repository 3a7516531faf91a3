#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/ranges.h>

#include <widegrad/autograd/graph.h>
#include <widegrad/core/text.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/nn/lora.h>
#include <widegrad/nn/matrices.h>

namespace wg::nn {
namespace {

std::string dotted(const std::string& first, const std::string& second) {
  return first.empty() || second.empty() ? first + second : first + "." + second;
}

/// Each target that names the site.
std::vector<std::string_view> targets_of(const LoraSite& site) {
  std::vector<std::string_view> targets;
  const auto add_ends = [&](std::string_view name) {
    targets.push_back(name);
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1))
      targets.push_back(name.substr(dot + 1));
  };
  add_ends(site.name);
  // Where a part goes by its Linear's name, that name stands for all of its parts.
  if (site.name.starts_with(site.linear)) add_ends(site.linear);
  return targets;
}

std::vector<std::string> last_words(const std::vector<LoraSite>& sites) {
  std::set<std::string> words;
  for (const LoraSite& site : sites) words.insert(site.name.substr(site.name.rfind('.') + 1));
  return {words.begin(), words.end()};
}

void write_adapter_weight(const Module& model, const std::string& name, const Tensor& value) {
  const Tensor whole = model.parameter(name).value();
  const bool grown = whole.rank() > 0 && value.rank() > 0 && whole.size(0) > value.size(0) &&
                     !matches_target(name, "lora_a") && !matches_target(name, "lora_b");
  const Tensor rows = grown ? whole.slice(0, 0, value.size(0)) : whole;
  WG_REQUIRE(rows.shape() == value.shape(), "the adapter's '{}' has shape {}, and the model needs {}", name,
             value.shape(), whole.shape());
  kernels::copy_into(rows, value.to(whole.device()));
}

void write_adapter_buffers(const Module& model, const Adapter& adapter) {
  const std::vector<NamedBuffer> buffers = model.buffers();
  for (const auto& [name, value] : adapter.buffers) {
    const auto own = std::ranges::find(buffers, name, &NamedBuffer::name);
    WG_REQUIRE(own != buffers.end() && own->value.shape() == value.shape(),
               "the adapter has a buffer '{}' of shape {}, and the model does not", name, value.shape());
    kernels::copy_into(own->value, value.to(own->value.device()));
  }
}

/// Gives the rows to each layer that has this table.
void add_token_rows(const Module& model, const std::string& name, const std::vector<int32_t>& ids) {
  const Variable table = model.parameter(name);
  const BuildScope wide({.dtype = DType::fp32, .device = table.device(), .initialize = true, .lazy = false});
  const TokenRows* first = nullptr;
  const auto give_rows = [&](auto& layer) {
    auto rows = std::make_unique<TokenRows>(table, ids, first);
    first = rows.get();
    layer.add_rows(std::move(rows));
  };
  for (const auto& each : model.modules()) {
    if (auto* const lookup = dynamic_cast<Embedding*>(each.second); lookup && lookup->weight().is_same(table))
      give_rows(*lookup);
    if (auto* const head = dynamic_cast<Linear*>(each.second); head && head->base_weight().is_same(table)) {
      WG_REQUIRE(head->is_plain() && !head->is_stack(), "LoRA cannot train rows of '{}'", name);
      give_rows(*head);
    }
  }
  WG_REQUIRE(first != nullptr, "LoRA trains rows of an Embedding or a head, and '{}' is neither's weight",
             name);
}

}  // namespace

float LoraConfig::scale() const {
  return static_cast<float>(alpha / (rank_stabilized ? std::sqrt(double(rank)) : double(rank)));
}

std::string LoraSite::a() const { return dotted(linear, dotted(part, "lora_a")); }
std::string LoraSite::b() const { return dotted(linear, dotted(part, "lora_b")); }

std::vector<LoraSite> lora_sites(const Module& model) {
  std::vector<LoraSite> sites;
  for (const auto& [name, linear] : projections(model)) {
    if (!linear->is_plain()) continue;
    std::vector<RowPart> parts = linear->base_weight().row_parts();
    if (parts.empty() || linear->is_stack()) parts = {{"", linear->base_weight().size(-2)}};
    int64_t row = 0;
    for (const auto& [part, rows] : parts) {
      sites.push_back({dotted(name, part), name, part, row, row + rows});
      row += rows;
    }
  }
  return sites;
}

bool matches_target(std::string_view name, std::string_view target) {
  return name == target || (name.ends_with(target) && name[name.size() - target.size() - 1] == '.');
}

std::vector<LoraSite> select_sites(const std::vector<LoraSite>& sites,
                                   const std::vector<std::string>& targets) {
  WG_REQUIRE(!sites.empty(),
             "LoRA adapts a model's plain nn::Linear layers, and this one has none but a head");
  if (targets.empty()) return sites;
  const std::set<std::string_view> wanted(targets.begin(), targets.end());
  std::set<std::string_view> unmet = wanted;
  std::vector<LoraSite> chosen;
  for (const LoraSite& site : sites) {
    bool is_wanted = false;
    for (const std::string_view target : targets_of(site)) {
      is_wanted = is_wanted || wanted.contains(target);
      unmet.erase(target);
    }
    if (is_wanted) chosen.push_back(site);
  }
  for (const std::string& target : targets) {
    WG_REQUIRE(!unmet.contains(target),
               "LoRA has no target '{}' in this model; choose from {}, or a longer end of a name such as {}",
               excerpt(target), fmt::to_string(fmt::join(last_words(sites), ", ")), sites[0].name);
  }
  return chosen;
}

std::vector<std::string> targets_for(const std::vector<LoraSite>& chosen,
                                     const std::vector<LoraSite>& sites) {
  std::vector<std::string> targets = last_words(chosen);
  if (select_sites(sites, targets).size() == chosen.size()) return targets;
  targets.clear();
  for (const LoraSite& site : chosen) targets.push_back(site.name);
  return targets;
}

void add_lora(Module& model, const LoraConfig& config, const std::vector<LoraSite>& sites) {
  WG_REQUIRE(config.rank >= 1 && config.rank <= LoraConfig::kMaxRank, "LoRA's rank is from 1 to {}, got {}",
             LoraConfig::kMaxRank, config.rank);
  WG_REQUIRE(config.scale() > 0 && std::isfinite(config.scale()), "LoRA's alpha has to be positive, got {}",
             config.alpha);
  WG_REQUIRE(config.dropout >= 0 && config.dropout < 1,
             "LoRA's dropout has to be at least 0 and below 1, got {}", config.dropout);
  const std::vector<std::pair<std::string, Linear*>> linears = projections(model);
  const std::map<std::string, Linear*> by_name(linears.begin(), linears.end());
  std::map<std::string, std::vector<TermOptions>> terms;
  for (const LoraSite& site : select_sites(sites.empty() ? lora_sites(model) : sites, config.targets)) {
    WG_REQUIRE(by_name.contains(site.linear) && by_name.at(site.linear)->is_plain(),
               "LoRA cannot adapt '{}': it needs a projection that is neither the head nor a subclass of "
               "Linear, and has no adapter yet",
               site.linear);
    const Shape& shape = by_name.at(site.linear)->base_weight().shape();
    WG_REQUIRE(0 <= site.begin && site.begin < site.end && site.end <= shape[-2],
               "LoRA: a weight of shape {} has no rows {} to {}", shape, site.begin, site.end);
    terms[site.linear].push_back({site.part.empty() ? "" : site.part + ".", site.begin, site.end, config.rank,
                                  config.scale(), config.dropout});
  }
  const std::vector<NamedParameter> base = model.parameters();
  std::vector<Variable> trained;
  for (const std::string& name : config.trained) trained.push_back(model.parameter(name));

  // In the model's order, on which the random values depend.
  for (const auto& [name, linear] : linears) {
    for (const TermOptions& term : terms[name]) linear->add_term(term);
  }
  for (const auto& [name, ids] : config.rows) add_token_rows(model, name, ids);
  for (const NamedParameter& each : base) each.variable.set_requires_grad(false);
  for (const Variable& each : trained) each.set_requires_grad(true);
}

bool has_lora(const Module& model) {
  return std::ranges::any_of(projections(model), [](const auto& each) { return each.second->has_terms(); });
}

void WithoutAdapter::use(bool on) const {
  for (const auto& each : model_.modules()) {
    if (auto* const linear = dynamic_cast<Linear*>(each.second)) linear->use_adapter(on);
    if (auto* const lookup = dynamic_cast<Embedding*>(each.second)) lookup->use_adapter(on);
  }
}

void load_adapter(Module& model, const Adapter& adapter) {
  for (const auto& [name, value] : adapter.weights) write_adapter_weight(model, name, value);
  write_adapter_buffers(model, adapter);
}

void merge_adapter(Module& model, const Adapter& adapter, const std::vector<LoraSite>& sites) {
  const std::vector<LoraSite> all = sites.empty() ? lora_sites(model) : sites;
  const std::vector<LoraSite> chosen = select_sites(all, adapter.config.targets);
  const auto weight_of = [&](const LoraSite& site) {
    return wg::detail::identity_of(model.parameter(site.linear + ".weight"));
  };
  std::map<const void*, std::set<std::string>> users;
  for (const LoraSite& site : all) users[weight_of(site)].insert(site.linear);
  for (const LoraSite& site : chosen) {
    WG_REQUIRE(adapter.weights.contains(site.a()) && adapter.weights.contains(site.b()),
               "the adapter has no pair for '{}'", site.name);
    for (const std::string& name : users.at(weight_of(site))) {
      WG_REQUIRE(name == site.linear, "cannot merge an adapter into '{}', whose weight is also that of '{}'",
                 site.linear, name);
    }
  }

  write_adapter_buffers(model, adapter);
  for (const std::string& name : adapter.config.trained) {
    if (adapter.weights.contains(name)) write_adapter_weight(model, name, adapter.weights.at(name));
  }
  for (const auto& [name, ids] : adapter.config.rows) {
    const auto rows = adapter.weights.find(TokenRows::parameter_for(name));
    WG_REQUIRE(rows != adapter.weights.end(), "the adapter has no rows for '{}'", name);
    kernels::modify(model.parameter(name).value(), [ids = ids, values = rows->second](const Tensor& table) {
      for (int64_t i = 0; i < std::ssize(ids); ++i)
        kernels::copy_into(table.select(0, ids[i]), values.select(0, i).to(table.device()));
    });
  }
  for (const LoraSite& site : chosen) {
    kernels::modify(model.parameter(site.linear + ".weight").value().slice(-2, site.begin, site.end),
                    [a = adapter.weights.at(site.a()), b = adapter.weights.at(site.b()),
                     scale = adapter.config.scale()](const Tensor& rows) {
                      const Tensor scaled = Tensor::empty(b.shape(), DType::fp32, rows.device());
                      kernels::affine_into(scaled, b.to(rows.device()), scale);
                      kernels::matmul_into({rows, true}, scaled, a.to(rows.device()));
                    });
  }
}

}  // namespace wg::nn
