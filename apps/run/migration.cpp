#include <widegrad/apps/run/migration.h>
#include <widegrad/apps/run/record.h>
#include <widegrad/apps/text/tokenizer.h>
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

}  // namespace

void migrate(Manifest& saved, const std::string& source) {
  const std::string& rules = saved.settings.emplace(kDataRulesSetting, kFirstDataRules).first->second;
  WG_REQUIRE(rules == kFirstDataRules || rules == kDataRules,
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
  if (saved.settings.contains("seq-len")) saved.model.emplace(kInitialWeightsFact, RunRecord::kRandomWeights);
}

std::string carry_over(Manifest& saved, const Manifest& now) {
  if (!saved.model.contains(kCustomLayersFact)) copy_fact(saved.model, now.model, kCustomLayersFact);
  if (saved.settings.at(kDataRulesSetting) != kFirstDataRules) return "";
  for (const char* key : {kDataRulesSetting, "packing", "chat-format", "chat-date"})
    copy_fact(saved.settings, now.settings, key);
  const bool read_anew = may_be_read_anew(saved.data, now.data);
  const bool validation_anew = saved.validation.empty() || now.validation.empty() ||
                               may_be_read_anew(saved.validation, now.validation);
  // Of a large text, only a sample was checked.
  copy_fact(saved.data, now.data, "text_checksum");
  if (!saved.validation.empty()) copy_fact(saved.validation, now.validation, "text_checksum");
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
      "the run began under an earlier release's rules for reading data, and goes on under today's, which "
      "give it other {}",
      saved.data == first.data && saved.model == first.model ? "rows to validate on" : "tokens or rows");
}

}  // namespace wg::train
