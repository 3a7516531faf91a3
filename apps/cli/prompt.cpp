#include <algorithm>

#include <widegrad/apps/cli/prompt.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::cli {
namespace {

std::vector<int32_t> encode_prompt(const data::Tokenizer& tokenizer, const std::string& text,
                                   int64_t vocab_size) {
  require_utf8(text, "--prompt");
  std::vector<int32_t> ids = tokenizer.encode(text);
  const std::optional<int32_t> begin = tokenizer.begin_of_text();
  if (begin && (ids.empty() || ids[0] != *begin)) ids.insert(ids.begin(), *begin);
  // With no prompt, the model starts where a document or a line does.
  if (ids.empty())
    ids = tokenizer.end_of_text() ? std::vector{*tokenizer.end_of_text()} : tokenizer.encode("\n");
  const int32_t largest = std::ranges::max(ids);
  WG_REQUIRE(
      largest < vocab_size,
      "--prompt has token id {}, and the model knows only {} ids; pass its own tokenizer with --tokenizer",
      largest, vocab_size);
  return ids;
}

}  // namespace

void GenerateFlags::declare(Flags& flags) {
  nn::Sampling& sampling = options.sampling;
  flags.add("--tokens N", options.max_tokens, "The most tokens to add", at_least(0));
  flags.add("--temperature X", sampling.temperature, "0 always takes the likeliest token", at_least(0));
  flags.add("--top-k N", sampling.top_k, "Draw among this many likeliest tokens; 0 for all", at_least(0));
  flags.add("--top-p X", sampling.top_p, "Draw among the likeliest that reach this probability",
            between(0, 1));
  flags.add("--seed N", options.seed, "For the draws");
  flags.add("--precision NAME", precision.precision, "A recipe, for its weights' dtype");
  flags.add("--no-cache", no_cache, "Run the whole text for each token, to check a model's KV cache");
}

nn::GenerateOptions GenerateFlags::asked() const {
  nn::GenerateOptions result = options;
  result.use_cache = !no_cache;
  return result;
}

std::unique_ptr<nn::LanguageModel> GenerateFlags::build(const train::ModelSource& source,
                                                        Device device) const {
  return source.build({.dtype = precision.recipe().param_dtype, .device = device});
}

nn::GenerateOptions fit_generation(const train::ModelSource& source, const train::TokenizerSource& tokenizer,
                                   nn::GenerateOptions options) {
  options.stop_ids = tokenizer.stop_ids();
  // A model's own folder may name others, and may have no tokenizer.
  if (!source.checkpoint && !source.is_preset())
    std::ranges::copy(nn::read_hf_stop_ids(source.folder), std::back_inserter(options.stop_ids));
  options.vocab_size = std::min(tokenizer.tokenizer.vocab_size(), source.spec.vocab_size());
  // A model trained from scratch has never seen a later position.
  options.window = source.known_positions().value_or(options.window);
  return options;
}

Prompt prepare_prompt(const train::ModelSource& source, const std::optional<std::filesystem::path>& choice,
                      const std::string& text, nn::GenerateOptions options) {
  const train::TokenizerSource files = source.tokenizer(choice);
  warn_of_wrong_tokenizer(source, files);
  return {files.tokenizer, encode_prompt(files.tokenizer, text, source.spec.vocab_size()),
          fit_generation(source, files, std::move(options)),
          text.empty() ? data::Place::start : data::Place::inside};
}

}  // namespace wg::cli
