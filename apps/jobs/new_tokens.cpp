#include <algorithm>
#include <set>

#include <widegrad/apps/jobs/new_tokens.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/nn/vocabulary.h>

namespace wg::train {
namespace {

/// Those below `known` that a sample of the examples has, beside the end of turn.
std::vector<int32_t> added_tokens_in(const data::Dataset& examples, const data::Tokenizer& tokenizer,
                                     int32_t end_of_turn, int64_t known) {
  constexpr int64_t kExamples = 256;
  constexpr size_t kMostTokens = 64;
  const std::map<int32_t, bool> added = tokenizer.added_tokens();
  std::set<int32_t> found = {end_of_turn};
  const int64_t count = std::min(kExamples, examples.size());
  for (int64_t i = 0; i < count; ++i) {
    const data::Batch example = data::read_batch(examples, std::array{examples.size() / count * i});
    for (const int32_t id : example.inputs.to_vector<int32_t>()) {
      if (id < known && found.size() < kMostTokens && added.contains(id)) found.insert(id);
    }
  }
  return {found.begin(), found.end()};
}

/// Empty for a model that has learned its end of turn, and so is no base.
std::vector<int32_t> unlearned_marks(const OpenJob& open, const data::Dataset& examples, int32_t end_of_turn,
                                     int64_t known) {
  ModelSource stored = open.model;
  if (stored.stored_vocab_size > 0) stored.spec = stored.spec.with("vocab_size", stored.stored_vocab_size);
  stored.lora.reset();
  const nn::LazyWeights lazy;
  const RandomScope unseen({});
  const std::vector<int32_t> ids =
      nn::unlearned_tokens(*stored.build({.device = Device::cpu()}),
                           added_tokens_in(examples, open.tokenizer.tokenizer, end_of_turn, known));
  return std::ranges::count(ids, end_of_turn) > 0 ? ids : std::vector<int32_t>();
}

void train_as_saved(OpenJob& open, const Manifest& saved) {
  const std::optional<LoraRecord> record = read_record(saved, open.job.out).lora;
  if (!record || !open.model.lora) return;
  nn::LoraConfig& config = open.model.lora->config;
  config.rows = record->config.rows;
  // A release may have trained whole tables for new tokens.
  if (config.trained.empty()) config.trained = record->config.trained;
}

}  // namespace

NewTokens train_new_tokens(OpenJob& open, const TrainingData& data, dist::Communicator& communicator) {
  if (data.saved()) {
    train_as_saved(open, *data.saved());
    return {};
  }
  const ModelSource& model = open.model;
  const data::Tokenizer& tokenizer = open.tokenizer.tokenizer;
  const int64_t known = open.own_tokenizer.tokenizer.vocab_size();
  const std::optional<int32_t> end = tokenizer.special_token(open.end_of_turn.value_or("")),
                               text_end = tokenizer.end_of_text();
  // A model that does not stop there was not tuned in this format.
  const bool stops = end && std::ranges::count(open.own_tokenizer.stop_ids(), *end) > 0;
  const bool may_start_anew = end && text_end && !stops && model.has_weights() && !open.is_dpo();
  const bool is_adapted = model.lora && !model.lora->weights.empty();

  NewTokens found;
  if (end && *end < std::min(known, model.spec.vocab_size()) && model.has_weights() && !is_adapted &&
      !open.is_dpo() && (model.lora || may_start_anew)) {
    const std::string list = together(communicator, "looking for unlearned tokens", [&] {
      return communicator.rank() == 0 ? Json(unlearned_marks(open, data.train(), *end, known)).dump() : "";
    })[0];
    for (const Json& id : Json::parse(list, "unlearned tokens").elements()) found.ids.push_back(id.as<int>());
  }
  for (int64_t id = known; id < tokenizer.vocab_size(); ++id) found.ids.push_back(static_cast<int32_t>(id));
  if (may_start_anew && std::ranges::count(found.ids, *end) > 0) found.ends = {*text_end, *end};
  open.model.train_token_rows(found.ids);
  return found;
}

}  // namespace wg::train
