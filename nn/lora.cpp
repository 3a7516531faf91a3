#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/ranges.h>

#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/core/text.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/random.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/kernels/staged_sink.h>
#include <widegrad/nn/language_model.h>
#include <widegrad/nn/lora.h>

namespace wg::nn {
namespace {

std::string dotted(const std::string& first, const std::string& second) {
  return first.empty() || second.empty() ? first + second : first + "." + second;
}

bool is_lora_target(const LoraSite& site, std::string_view target) {
  // Where a part goes by its Linear's name, that name stands for all of its parts.
  return matches_target(site.name, target) ||
         (site.name.starts_with(site.linear) && matches_target(site.linear, target));
}

std::vector<std::string> last_words(const std::vector<LoraSite>& sites) {
  std::set<std::string> words;
  for (const LoraSite& site : sites) words.insert(site.name.substr(site.name.rfind('.') + 1));
  return {words.begin(), words.end()};
}

/// Some columns of a product gain low @ b transposed.
struct LowRankTerm {
  Tensor low, b;
  int64_t first_column;

  Tensor columns(const Tensor& y) const { return y.slice(1, first_column, first_column + b.size(0)); }
};

/// linear() with those terms added in place, so that no second result of its size is made. The inputs are x,
/// the weight, the bias, and then each term's two factors.
Variable linear_with_terms(const std::vector<Variable>& inputs, std::vector<LowRankTerm> terms,
                           Fp8Weight* fp8) {
  const Variable &x = inputs[0], &weight = inputs[1], &bias = inputs[2];
  const Tensor rows = kernels::reshape(x.value(), {-1, x.size(-1)});
  std::optional<Fp8Product> narrow;
  if (fp8 != nullptr) narrow.emplace(x, weight, bias, *fp8);
  const Tensor y = narrow
                       ? narrow->take_result()
                       : kernels::matmul(rows, weight.value().t(), bias.defined() ? bias.value() : Tensor());
  for (const LowRankTerm& term : terms) kernels::matmul_into({term.columns(y), true}, term.low, term.b.t());
  return record("lora", y.view(x.shape().with(-1, y.size(1))), inputs,
                [input = weight.requires_grad() ? SavedInput(x) : SavedInput(), narrow,
                 weight = weight.value(), terms = std::move(terms)](const Tensor& grad_y, Sinks& grad) {
                  const Tensor dy = kernels::dense_rows(grad_y);
                  const auto write = [&](size_t i, const Tensor& left, const Tensor& right) {
                    const kernels::StagedSink out(grad[i], {left.size(0), right.size(1)});
                    if (out.sink()) kernels::matmul_into(out.sink(), left, right);
                    out.commit();
                  };
                  if (narrow) {
                    narrow->backward(grad[0], grad[1], dy);
                  } else {
                    write(0, dy, weight);
                    if (grad.wanted(1)) write(1, dy.t(), kernels::dense_rows(input.value()));
                  }
                  if (grad[2]) kernels::sum_into(grad[2], dy);
                  for (size_t i = 0; i < terms.size(); ++i) {
                    write(3 + 2 * i, terms[i].columns(dy), terms[i].b);
                    write(4 + 2 * i, terms[i].columns(dy).t(), terms[i].low);
                  }
                });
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
    std::vector<RowPart> parts = linear->weight().row_parts();
    if (parts.empty()) parts = {{"", linear->weight().size(0)}};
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
  for (const std::string& target : targets) {
    WG_REQUIRE(std::ranges::any_of(sites, [&](const LoraSite& site) { return is_lora_target(site, target); }),
               "LoRA has no target '{}' in this model; choose from {}, or a longer end of a name such as {}",
               excerpt(target), fmt::to_string(fmt::join(last_words(sites), ", ")), sites[0].name);
  }
  std::vector<LoraSite> chosen;
  std::ranges::copy_if(sites, std::back_inserter(chosen), [&](const LoraSite& site) {
    return targets.empty() ||
           std::ranges::any_of(targets, [&](const std::string& name) { return is_lora_target(site, name); });
  });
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

LoraLinear::LoraLinear(const Linear& base, const LoraConfig& config, const std::vector<LoraSite>& sites)
    : Fp8Linear(base), scale_(config.scale()), dropout_(config.dropout) {
  WG_REQUIRE(config.rank >= 1 && config.rank <= LoraConfig::kMaxRank, "LoRA's rank is from 1 to {}, got {}",
             LoraConfig::kMaxRank, config.rank);
  WG_REQUIRE(scale_ > 0 && std::isfinite(scale_), "LoRA's alpha has to be positive, got {}", config.alpha);
  WG_REQUIRE(dropout_ >= 0 && dropout_ < 1, "LoRA's dropout has to be at least 0 and below 1, got {}",
             dropout_);
  // An optimizer's masters then start unrounded, whatever the base's dtype.
  const BuildScope wide({DType::fp32, weight().device()});
  const int64_t in = weight().size(1);
  const float bound = 1 / std::sqrt(static_cast<float>(in));
  for (const LoraSite& site : sites) {
    WG_REQUIRE(0 <= site.begin && site.begin < site.end && site.end <= weight().size(0),
               "LoRA: a weight of shape {} has no rows {} to {}", weight().shape(), site.begin, site.end);
    const Variable a = add_parameter(dotted(site.part, "lora_a"), {config.rank, in}, {});
    kernels::fill_uniform(a.value(), next_random_key(), -bound, bound);
    const Variable b = add_parameter(dotted(site.part, "lora_b"), {site.end - site.begin, config.rank}, {});
    pairs_.push_back({a, b, site.begin});
  }
}

Variable LoraLinear::forward(const Variable& x) {
  std::vector<Variable> inputs = {x, weight(), bias()};
  std::vector<LowRankTerm> terms;
  for (const Pair& pair : pairs_) {
    const Variable low = linear(dropout(x, is_training() ? dropout_ : 0), cast(pair.a, x.dtype())) * scale_;
    const Variable b = cast(pair.b, x.dtype());
    inputs.insert(inputs.end(), {low, b});
    terms.push_back({kernels::reshape(low.value(), {-1, b.size(1)}), b.value(), pair.first_row});
  }
  return linear_with_terms(inputs, std::move(terms), fp8());
}

std::string LoraLinear::details() const { return fmt::format("scale {}, dropout {}", scale_, dropout_); }

void add_lora(Module& model, const LoraConfig& config, const std::vector<LoraSite>& sites) {
  std::map<std::string, std::vector<LoraSite>> by_linear;
  for (LoraSite& site : select_sites(sites.empty() ? lora_sites(model) : sites, config.targets))
    by_linear[site.linear].push_back(std::move(site));
  const std::vector<NamedParameter> base = model.parameters();
  std::vector<Variable> trained;
  for (const std::string& name : config.trained) trained.push_back(model.parameter(name));

  replace_linears(model, [&](const std::string& name, const Linear& old) {
    return by_linear.contains(name) ? std::make_unique<LoraLinear>(old, config, by_linear.at(name)) : nullptr;
  });
  for (const NamedParameter& each : base) each.variable.set_requires_grad(false);
  for (const Variable& each : trained) each.set_requires_grad(true);
}

void load_adapter(Module& model, const Adapter& adapter) {
  for (const auto& [name, value] : adapter.weights) write_adapter_weight(model, name, value);
}

void merge_adapter(Module& model, const Adapter& adapter, const std::vector<LoraSite>& sites) {
  const std::vector<LoraSite> all = sites.empty() ? lora_sites(model) : sites;
  const std::vector<LoraSite> chosen = select_sites(all, adapter.config.targets);
  std::vector<std::pair<Variable, std::string>> users;
  users.reserve(all.size());
  for (const LoraSite& site : all) users.emplace_back(model.parameter(site.linear + ".weight"), site.linear);
  for (const LoraSite& site : chosen) {
    WG_REQUIRE(adapter.weights.contains(site.a()) && adapter.weights.contains(site.b()),
               "the adapter has no pair for '{}'", site.name);
    const Variable weight = model.parameter(site.linear + ".weight");
    for (const auto& [other, name] : users) {
      WG_REQUIRE(name == site.linear || !other.is_same(weight),
                 "cannot merge an adapter into '{}', whose weight is also that of '{}'", site.linear, name);
    }
  }

  for (const std::string& name : adapter.config.trained) {
    if (adapter.weights.contains(name)) write_adapter_weight(model, name, adapter.weights.at(name));
  }
  for (const LoraSite& site : chosen) {
    kernels::modify(model.parameter(site.linear + ".weight").value().slice(0, site.begin, site.end),
                    [a = adapter.weights.at(site.a()), b = adapter.weights.at(site.b()),
                     scale = adapter.config.scale()](const Tensor& rows) {
                      const Tensor scaled = Tensor::empty(b.shape(), DType::fp32, rows.device());
                      kernels::affine_into(scaled, b.to(rows.device()), scale);
                      kernels::matmul_into({rows, true}, scaled, a.to(rows.device()));
                    });
  }
}

}  // namespace wg::nn
