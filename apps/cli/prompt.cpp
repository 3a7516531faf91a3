#include <algorithm>

#include <widegrad/apps/cli/prompt.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::cli {
namespace {

std::vector<int32_t> encode_prompt(const data::Tokenizer& tokenizer, const std::string& text,
                                   int64_t vocab_size) {
  require_utf8(text, "--prompt");
  std::vector<int32_t> ids = tokenizer.encode(text);
  if (const std::optional<int32_t> begin = tokenizer.begin_of_text()) ids.insert(ids.begin(), *begin);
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

Prompt prepare_prompt(const train::ModelSource& source, const std::optional<std::filesystem::path>& choice,
                      const std::string& text, nn::GenerateOptions options) {
  const train::TokenizerSource files = source.tokenizer(choice);
  const data::Tokenizer& tokenizer = files.tokenizer;
  warn_of_wrong_tokenizer(source, files);
  const std::vector<int32_t> prompt = encode_prompt(tokenizer, text, source.spec.vocab_size());
  options.stop_ids = files.stop_ids();
  // A model's own folder may name others, and may have no tokenizer.
  if (!source.checkpoint && !source.is_preset())
    std::ranges::copy(nn::read_hf_stop_ids(source.folder), std::back_inserter(options.stop_ids));
  options.vocab_size = std::min(tokenizer.vocab_size(), source.spec.vocab_size());
  // A model trained from scratch has never seen a later position.
  if (source.trained_from_scratch()) options.window = source.trained_seq_len().value_or(0);
  return {tokenizer, prompt, std::move(options)};
}

}  // namespace wg::cli
