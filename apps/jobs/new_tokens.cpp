#include <algorithm>
#include <cmath>
#include <set>

#include <widegrad/apps/jobs/new_tokens.h>
#include <widegrad/apps/jobs/trainer_options.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>

namespace wg::train {
namespace {

/// Up to `count` of them, evenly spaced.
data::Batch some_examples(const data::Dataset& examples, int64_t count) {
  std::vector<int64_t> indices(std::min(count, examples.size()));
  for (int64_t i = 0; i < std::ssize(indices); ++i) indices[i] = examples.size() / std::ssize(indices) * i;
  return data::read_batch(examples, indices);
}

/// The added tokens of some examples, but for those that any text has.
std::set<int32_t> marks_in(const data::Dataset& examples, const data::Tokenizer& tokenizer) {
  constexpr int64_t kExamples = 256;
  constexpr size_t kMostMarks = 64;
  std::map<int32_t, bool> added = tokenizer.added_tokens();
  std::erase_if(added, [&](const auto& token) {
    const int32_t id = token.first;
    return id == tokenizer.end_of_text() || id == tokenizer.begin_of_text() ||
           data::trimmed(tokenizer.token_bytes(id)).empty();
  });
  std::set<int32_t> found;
  for (const int32_t id : some_examples(examples, kExamples).inputs.to_vector<int32_t>())
    if (added.contains(id) && found.size() < kMostMarks) found.insert(id);
  return found;
}

/// Training pushes down a token that no text has, at every step. So at the ends of some answers, the model
/// finds it less likely than a guess would. The model is built for this alone, since what trains depends on
/// the result.
bool never_learned(const OpenJob& open, const data::Dataset& examples, int32_t end_of_turn,
                   const std::shared_ptr<dist::Communicator>& communicator) {
  constexpr int64_t kExamples = 4;
  constexpr double kMargin = 0.5;
  const data::Batch some = some_examples(examples, kExamples);
  // A program's own data set may have targets of any kind.
  if (some.targets.dtype() != DType::int32 || some.targets.shape() != some.inputs.shape() ||
      std::ranges::count(some.targets.to_vector<int32_t>(), end_of_turn) == 0) {
    return false;
  }
  const data::TensorDataset ends(
      some.inputs, where(eq(some.targets, end_of_turn), some.targets, kIgnoreTarget).value(), some.fields);

  const optim::Sharding sharding = open.job.sharding();
  const DType dtype = open.job.precision.value().param_dtype;
  ModelSource base = open.model;
  base.lora.reset();
  const nn::LazyWeights lazy(sharding.zero == 3);
  const RandomScope unseen({});
  const std::unique_ptr<nn::LanguageModel> model =
      base.build({.dtype = dtype, .device = communicator->device()});
  if (sharding.zero == 3) optim::shard_weights(model->parameters(), dtype, communicator, sharding.offload);
  const double loss =
      evaluate(*model, token_loss(*model), ends, *communicator, {.micro_batch = 1, .verbose = false}).loss;
  return loss > std::log(double(model->vocab_size())) + kMargin;
}

NewTokens train_as_saved(OpenJob& open, const Manifest& saved) {
  const std::optional<LoraRecord> record = read_record(saved, open.job.out).lora;
  if (!record || !open.model.lora) return {};
  nn::LoraConfig& config = open.model.lora->config;
  config.rows = record->config.rows;
  // A release may have trained whole tables for new tokens.
  if (config.trained.empty()) config.trained = record->config.trained;
  if (!saved.job.contains(kRowRateFact)) return {};
  return {.lr_scale = Json::parse(saved.job.at(kRowRateFact), kRowRateFact).as<double>()};
}

}  // namespace

NewTokens train_new_tokens(OpenJob& open, const TrainingData& data,
                           const std::shared_ptr<dist::Communicator>& communicator) {
  if (data.saved()) return train_as_saved(open, *data.saved());
  ModelSource& model = open.model;
  const data::Tokenizer& tokenizer = open.tokenizer.tokenizer;
  const int64_t known = open.own_tokenizer.tokenizer.vocab_size();
  std::set<int32_t> ids;
  for (int64_t id = known; id < tokenizer.vocab_size(); ++id) ids.insert(static_cast<int32_t>(id));

  NewTokens found;
  // DPO starts from a model that answers already, and has to start as its reference.
  const std::optional<int32_t> end = tokenizer.special_token(open.end_of_turn.value_or(""));
  if (end && model.has_weights() && !open.is_dpo()) {
    // A model whose own files stop at that token may have been tuned on it, so its row is never replaced.
    const bool can_copy =
        tokenizer.end_of_text() && std::ranges::count(open.own_tokenizer.stop_ids(), *end) == 0;
    const bool can_help = model.lora ? model.lora->weights.empty() : can_copy;
    if (*end >= known || (can_help && never_learned(open, data.train(), *end, communicator))) {
      ids.merge(marks_in(data.train(), tokenizer));
      ids.insert(*end);
      if (can_copy) found.ends = {tokenizer.end_of_text().value(), *end};
    }
  }
  model.train_token_rows({ids.begin(), ids.end()});
  if (const double lr = open.job.lr.value();
      !ids.empty() && model.lora && !model.lora->config.rows.empty() && lr > 0 && !open.is_dpo())
    found.lr_scale = std::max(1.0, rate_for_new_weights(model.spec) / lr);
  return found;
}

}  // namespace wg::train
