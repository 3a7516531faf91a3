#include <algorithm>
#include <fstream>

#include <widegrad/apps/run/migration.h>
#include <widegrad/apps/run/record.h>
#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/core/file.h>
#include <widegrad/nn/matrices.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/recipe.h>

namespace wg::train {
namespace {

void copy_fact(Facts& to, const Facts& from, const char* key) {
  if (from.contains(key)) to[key] = from.at(key);
}

/// Whether these may be the same files, first as one stream of tokens and now as today's rules read them.
bool may_be_read_anew(const Facts& first, const Facts& now) {
  if (!first.contains("tokens") || !first.contains("seq_len")) return false;
  // A stream with more facts than these and its checksum was cut as streams are today.
  return now.contains("records") || (first.size() == 3 && now.contains("tokens") && now.contains("seq_len") &&
                                     now.at("seq_len") == first.at("seq_len"));
}

/// Whether they are of the same tokens in rows of the same length, however those are divided.
bool has_same_tokens(const Facts& first, const Facts& now) {
  const auto is_checksum = [](const auto& fact) { return fact.first.ends_with("checksum"); };
  return std::ranges::any_of(first, is_checksum) && std::ranges::all_of(first, [&](const auto& fact) {
           const auto& [key, value] = fact;
           const bool counts = is_checksum(fact) || key.ends_with("seq_len") || key.ends_with("share");
           return !counts || (now.contains(key) && now.at(key) == value);
         });
}

constexpr const char* kNewRules =
    "the run began under an earlier release's rules for reading data, and goes on under today's, which give "
    "it other";

/// The second rules scored some answers that they should not have, and made marks of some text. That changed
/// only records. A job that still has its tokens goes on with them, and says so by its rules.
std::string leave_second_rules(Manifest& saved, const Manifest& now) {
  copy_fact(saved.settings, now.settings, kDataRulesSetting);
  for (const char* key : {"chat-format", "chat-date"}) {
    if (!saved.settings.contains(key)) copy_fact(saved.settings, now.settings, key);
  }
  const auto has_records = [](const Facts& data) {
    return std::ranges::any_of(data, [](const auto& fact) { return fact.first.ends_with("records"); });
  };
  if (saved.settings.at(kDataRulesSetting) == kSecondDataRules || !has_records(saved.data) ||
      !has_records(now.data) || (saved.data == now.data && saved.validation == now.validation))
    return "";
  saved.data = now.data;
  saved.validation = now.validation;
  return fmt::format("{} tokens or rows", kNewRules);
}

/// Such a run does not know where its model and its data are.
Facts job_from_settings(const Manifest& saved, int64_t checkpoints) {
  Facts job = saved.settings;
  job.erase("packing");  // what came of the flag, which may not have been given
  job.erase("chat-format");
  job.insert(saved.fixed.begin(), saved.fixed.end());
  if (job["optimizer"].ends_with("+muon")) job["optimizer"] = "muon";
  for (const char* key : {"zero", "offload"}) copy_fact(job, saved.layout, key);
  for (const std::string key : {"rank", "alpha", "targets"}) {
    if (saved.model.contains("lora_" + key)) job["lora-" + key] = saved.model.at("lora_" + key);
  }
  job.insert({{"held-out-by-content", "false"}, {"held-out-tokens", "0"}, {"strict-splits", "false"}});
  if (saved.settings.contains("chat-format") && saved.data.contains("records")) job[kEndOfTurnFact] = "";
  if (checkpoints > 2) job["keep"] = "0";  // it was told to keep more than the default, and not how many
  return job;
}

}  // namespace

void gain_checksums(Manifest& saved, const Manifest& now, std::string_view kind) {
  for (const auto section : {&Manifest::data, &Manifest::validation}) {
    for (const auto& fact : now.*section) {
      if (fact.first.ends_with(kind) && !(saved.*section).empty()) (saved.*section).insert(fact);
    }
  }
}

std::string id_without_marker(const std::filesystem::path& run) {
  std::string line;
  std::getline(std::ifstream(run / "metrics.jsonl") >> std::ws, line);
  return line.empty() ? "" : checksum(as_bytes(line));
}

void migrate(Manifest& saved, const std::string& source, int64_t checkpoints) {
  const std::string& rules = saved.settings.emplace(kDataRulesSetting, kFirstDataRules).first->second;
  WG_REQUIRE(rules == kFirstDataRules || rules == kSecondDataRules || rules == kDataRules,
             "{}: the run reads its data by rules of version {}, and this release knows up to {}; use a "
             "newer one",
             source, rules, kDataRules);
  saved.fixed.insert(
      {{"seed", "0"}, {"precision", to_string(optim::Recipe())}, {"optimizer", optim::adamw().name}});
  if (const std::optional<nn::ModelSpec> spec = find_spec(saved.model, source)) {
    saved.model.merge(spec_facts(*spec));
    saved.model.emplace(kTokenizerFact, data::Tokenizer().fingerprint());
  }
  // Only a job records its sequence length, and only a job knows what its weights began as.
  if (!saved.settings.contains("seq-len")) return;
  saved.model.emplace(kInitialWeightsFact, RunRecord::kRandomWeights);
  if (saved.job.empty()) saved.job = job_from_settings(saved, checkpoints);
}

std::string carry_over(Manifest& saved, const Manifest& now) {
  if (!saved.model.contains(kCustomLayersFact)) copy_fact(saved.model, now.model, kCustomLayersFact);
  const bool read_anew = may_be_read_anew(saved.data, now.data) || has_same_tokens(saved.data, now.data);
  const bool validation_anew = saved.validation.empty() || now.validation.empty() ||
                               may_be_read_anew(saved.validation, now.validation) ||
                               has_same_tokens(saved.validation, now.validation);
  gain_checksums(saved, now, "tokens_checksum");
  if (saved.settings.at(kDataRulesSetting) == kSecondDataRules) return leave_second_rules(saved, now);
  if (saved.settings.at(kDataRulesSetting) != kFirstDataRules) return "";
  for (const char* key : {kDataRulesSetting, "packing", "chat-format", "chat-date"})
    copy_fact(saved.settings, now.settings, key);
  gain_checksums(saved, now, "text_checksum");
  if (!read_anew) return "";

  const Manifest first = saved;
  saved.data = now.data;
  if (validation_anew) saved.validation = now.validation;
  // A tokenizer's other files may add tokens now. Plain bytes have none.
  const std::string bytes = data::Tokenizer().fingerprint();
  const auto has_tokenizer = [&](const Facts& model) {
    return model.contains(kTokenizerFact) && model.at(kTokenizerFact) != bytes;
  };
  if (has_tokenizer(saved.model) && has_tokenizer(now.model))
    copy_fact(saved.model, now.model, kTokenizerFact);
  if (saved.data == first.data && saved.validation == first.validation && saved.model == first.model)
    return "";
  return fmt::format(
      "{} {}", kNewRules,
      saved.data == first.data && saved.model == first.model ? "rows to validate on" : "tokens or rows");
}

void keep_matrix_rules(std::vector<optim::ParameterGroup>& groups, const nn::Module& model,
                       const optim::StateHeader& saved) {
  for (const NamedParameter& each : nn::detail::routers_and_kernels(model)) {
    const auto spec = std::ranges::find(saved.parameters, each.name, &dist::ParameterSpec::name);
    if (spec == saved.parameters.end() || spec->rule == 0) continue;
    const auto has_it = [&](const optim::ParameterGroup& group) {
      return std::ranges::count(group.parameters, each.name, &NamedParameter::name) > 0;
    };
    const auto had_it = std::ranges::find_if(groups, [&](const optim::ParameterGroup& group) {
      return group.rule && group.rule->direction && group.rule->name == saved.rule_of(*spec).name;
    });
    if (had_it != groups.end() && std::ranges::none_of(groups, has_it)) had_it->parameters.push_back(each);
  }
}

}  // namespace wg::train
