#include <algorithm>
#include <cmath>
#include <mutex>
#include <numbers>

#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/rotary.h>
#include <widegrad/nn/config_values.h>
#include <widegrad/nn/rope.h>

namespace wg::nn {
namespace {

/// In the order of RopeScaling.
constexpr std::array<std::string_view, 4> kScalingTypes = {"linear", "llama3", "yarn", "longrope"};

/// Calls f(key, field) for each field. Files depend on these keys, so they never change.
template <class S, class F>
void visit_scaling(S& s, F&& f) {
  using Kind = std::remove_const_t<S>;
  f("factor", s.factor);
  if constexpr (std::is_same_v<Kind, Llama3Scaling>) {
    f("low_frequency_factor", s.low_frequency_factor);
    f("high_frequency_factor", s.high_frequency_factor);
  } else if constexpr (std::is_same_v<Kind, YarnScaling>) {
    f("beta_fast", s.beta_fast);
    f("beta_slow", s.beta_slow);
    f("truncate", s.truncate);
    f("mscale", s.mscale);
    f("mscale_all_dim", s.mscale_all_dim);
  } else if constexpr (std::is_same_v<Kind, LongScaling>) {
    f("short_factor", s.short_factor);
    f("long_factor", s.long_factor);
  }
  if constexpr (requires { s.attention_factor; }) f("attention_factor", s.attention_factor);
  if constexpr (requires { s.original_context_length; })
    f("original_context_length", s.original_context_length);
}

std::string spelled(std::string_view key, Spelling spelling) {
  static const std::map<std::string_view, std::string_view> theirs = {
      {"type", "rope_type"},
      {"low_frequency_factor", "low_freq_factor"},
      {"high_frequency_factor", "high_freq_factor"},
      {"original_context_length", "original_max_position_embeddings"}};
  return std::string(spelling == Spelling::transformers && theirs.contains(key) ? theirs.at(key) : key);
}

template <class Kind>
Kind read_scaling(const Json& json, Kind scaling) {
  std::vector<std::string> known = {"type", "rope_type"};
  visit_scaling(scaling, [&]<class T>(const std::string& own, T& field) {
    const std::string theirs = spelled(own, Spelling::transformers);
    known.insert(known.end(), {own, theirs});
    const bool needed =
        std::is_same_v<T, std::vector<double>> ||
        (own == "factor" && std::is_same_v<T, double> && !std::is_same_v<Kind, Llama3Scaling>);
    if (!needed && !json.has(own) && !json.has(theirs)) return;
    const Json value = json[json.has(own) ? own : theirs];
    if constexpr (std::is_same_v<T, bool>) {
      field = value.as<bool>();
    } else if constexpr (std::is_same_v<T, int64_t>) {
      field = value.as_integer(1, INT32_MAX);
    } else if constexpr (std::is_same_v<T, std::vector<double>>) {
      for (const Json& each : value.elements()) field.push_back(detail::positive(each));
    } else if (!own.starts_with("mscale") || value.as<double>() != 0) {  // there, 0 stands for none
      field = detail::positive(value);
    }
  });
  for (const auto& [key, value] : json.members()) {
    if (!value.is_null() && std::ranges::count(known, key) == 0)
      value.reject("is not known to this release, for this type of scaling");
  }
  return scaling;
}

/// The share of its frequency that pair `i` keeps whole. The rest is divided by the factor.
double kept_by_yarn(const YarnScaling& s, const Rope& rope, int64_t i) {
  const auto pair_with = [&](double turns) {
    return double(rope.size) * std::log(double(s.original_context_length) / (2 * std::numbers::pi * turns)) /
           (2 * std::log(rope.theta));
  };
  const double fast = pair_with(s.beta_fast), slow = pair_with(s.beta_slow);
  const double first = std::max(s.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(s.truncate ? std::ceil(slow) : slow, double(rope.size - 1));
  return 1 - std::clamp((double(i) - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
}

double kept_by_llama3(const Llama3Scaling& s, double frequency) {
  const double turns = double(s.original_context_length) * frequency / (2 * std::numbers::pi);
  return std::clamp((turns - s.low_frequency_factor) / (s.high_frequency_factor - s.low_frequency_factor),
                    0.0, 1.0);
}

template <class Kind>
const Kind* scaled_by(const Rope& rope) {
  return rope.scaling ? std::get_if<Kind>(&*rope.scaling) : nullptr;
}

}  // namespace

void Rope::validate() const {
  WG_REQUIRE(size > 0 && size % 2 == 0, "the model's head_dim has to be even for RoPE, got {}", size);
  detail::require_positive("rope_theta", theta);
  if (!scaling) return;
  const auto check = [&]<class T>(const char* key, const T& field) {
    const std::string name = fmt::format("rope_scaling.{}", key);
    if constexpr (std::is_same_v<T, std::vector<double>>) {
      WG_REQUIRE(std::ssize(field) == size / 2,
                 "the model's {} needs a value for each of the {} pairs that turn, got {}", name, size / 2,
                 field.size());
      for (const double each : field) detail::require_positive(name, each);
    } else if constexpr (std::is_same_v<T, std::optional<double>>) {
      detail::require_positive(name, field.value_or(1));
    } else if constexpr (!std::is_same_v<T, bool>) {
      detail::require_positive(name, double(field));
    }
  };
  std::visit([&](const auto& kind) { visit_scaling(kind, check); }, *scaling);
  if (const auto* const s = scaled_by<Llama3Scaling>(*this)) {
    WG_REQUIRE(s->high_frequency_factor > s->low_frequency_factor,
               "the model's rope_scaling needs a high_freq_factor above its low_freq_factor, got {} and {}",
               s->high_frequency_factor, s->low_frequency_factor);
  }
  const std::vector<double> all = frequencies();
  WG_REQUIRE(
      std::isfinite(magnitude()) && std::ranges::all_of(all, [](double x) { return std::isfinite(x); }),
      "the model's rope_scaling gives no finite angles; check its rope_theta and its "
      "original_max_position_embeddings");
}

std::vector<double> Rope::frequencies(int64_t length) const {
  std::vector<double> all(size / 2);
  for (int64_t i = 0; i < size / 2; ++i) {
    double& frequency = all[i];
    frequency = std::pow(theta, -double(i) / double(all.size()));
    const auto blend = [&](double kept, double factor) { frequency *= kept + (1 - kept) / factor; };
    if (const auto* const s = scaled_by<LinearScaling>(*this)) blend(0, s->factor);
    if (const auto* const s = scaled_by<Llama3Scaling>(*this))
      blend(kept_by_llama3(*s, frequency), s->factor);
    if (const auto* const s = scaled_by<YarnScaling>(*this)) blend(kept_by_yarn(*s, *this, i), s->factor);
    if (const auto* const s = scaled_by<LongScaling>(*this))
      blend(0, (length > s->original_context_length ? s->long_factor : s->short_factor).at(i));
  }
  return all;
}

double Rope::magnitude() const {
  if (const auto* const s = scaled_by<YarnScaling>(*this)) {
    const auto weighted = [&](double weight) {
      return 1 + 0.1 * weight * std::log(std::max(s->factor, 1.0));
    };
    return s->attention_factor.value_or(
        s->mscale && s->mscale_all_dim ? weighted(*s->mscale) / weighted(*s->mscale_all_dim) : weighted(1));
  }
  if (const auto* const s = scaled_by<LongScaling>(*this)) {
    const auto original = double(s->original_context_length);
    const double factor = s->factor.value_or(double(context_length) / original);
    return s->attention_factor.value_or(factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original))
                                                   : 1);
  }
  return 1;
}

std::optional<int64_t> Rope::longest_short_text() const {
  const auto* const s = scaled_by<LongScaling>(*this);
  return s != nullptr ? std::optional(s->original_context_length) : std::nullopt;
}

RotaryTable::RotaryTable(const Rope& rope) : longest_short_text_(rope.longest_short_text()) {
  rope.validate();
  short_ = {rope.frequencies()};
  long_ = {rope.frequencies(INT64_MAX)};
  magnitude_ = rope.magnitude();
}

Tensor RotaryTable::rows(int64_t begin, int64_t end, Device device, int64_t length) {
  const bool is_long = longest_short_text_ && (length > 0 ? length : end) > *longest_short_text_;
  auto& [frequencies, tables] = is_long ? long_ : short_;
  if (shapes_only()) return Tensor::empty({end - begin, 2, std::ssize(frequencies)});
  static std::mutex mutex;  // several threads may run one model
  const std::lock_guard lock(mutex);
  if (!tables.empty() && tables.back().device() != device) tables.clear();
  const int64_t known = tables.empty() ? 0 : tables.back().size(0);
  if (tables.empty() || end > known)
    tables.push_back(kernels::rotary_table(frequencies, std::max(end, 2 * known), device, magnitude_));
  return tables.back().slice(0, begin, end);
}

Json to_json(const RopeScaling& scaling, Spelling spelling) {
  Json::Members members = {{spelled("type", spelling), kScalingTypes.at(scaling.index())}};
  const auto add = [&]<class T>(const char* key, const T& field) {
    Json value = field;
    if constexpr (std::is_same_v<T, double>)
      value = spelling == Spelling::own ? detail::stored_number(field) : value;
    if (!value.is_null()) members.emplace_back(spelled(key, spelling), value);
  };
  std::visit([&](const auto& kind) { visit_scaling(kind, add); }, scaling);
  return Json::object(members);
}

std::optional<RopeScaling> read_rope_scaling(const Json& json, int64_t context_length) {
  if (json.is_null()) return {};
  const Json type = json[json.has("type") && !json.has("rope_type") ? "type" : "rope_type"];
  const auto name = type.as<std::string>();
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (json.has(key)) json[key].reject("is no part of a scaling; give it as a key of its own");
  }
  if (name == "default") return {};
  if (name == "linear") return read_scaling(json, LinearScaling());
  if (name == "llama3") return read_scaling(json, Llama3Scaling());
  if (name == "yarn") return read_scaling(json, YarnScaling{.original_context_length = context_length});
  if (name == "longrope") return read_scaling(json, LongScaling{.original_context_length = context_length});
  detail::reject_unsupported(type, "default, linear, llama3, yarn and longrope");
}

}  // namespace wg::nn
