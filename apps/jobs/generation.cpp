// Job::sample() and Job::chat()
#include <algorithm>

#include <widegrad/apps/jobs/chat.h>
#include <widegrad/apps/jobs/claims.h>
#include <widegrad/apps/jobs/generation.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::train {

nn::GenerateOptions fit_generation(const ModelSource& source, const TokenizerSource& tokenizer,
                                   nn::GenerateOptions options) {
  std::ranges::copy(tokenizer.stop_ids(), std::back_inserter(options.stop_ids));
  // A model's own folder may name others, and may have no tokenizer.
  if (!source.checkpoint)
    std::ranges::copy(nn::read_hf_stop_ids(source.folder), std::back_inserter(options.stop_ids));
  if (options.vocab_size == 0)
    options.vocab_size = std::min(tokenizer.tokenizer.vocab_size(), source.spec.vocab_size());
  // A model trained from scratch has never seen a later position.
  if (options.window == 0) options.window = source.record.known_positions.value_or(0);
  return options;
}

std::unique_ptr<nn::LanguageModel> build_to_generate(const Job& job, const ModelSource& source,
                                                     bool use_cache) {
  const Device device = job.machine.select();
  require_claims(source, std::vector(use_cache ? 1 : 0, nn::Claim::cache), device);
  auto model =
      source.build({.dtype = job.precision ? job.precision->param_dtype : DType::fp32, .device = device});
  nn::use_wide_residual(*model, job.precision && job.precision->residual == optim::ResidualDtype::fp32);
  return model;
}

Sample Job::sample(const std::string& prompt, const nn::GenerateOptions& options,
                   const ShowText& show) const {
  const ModelSource source = open_trained_model(*this);
  const TokenizerSource files = trained_tokenizer(*this, source);
  require_tokenizer(source, files);
  warn_of_wrong_tokenizer(source, files);
  require_utf8(prompt, "--prompt");
  const std::vector<int32_t> start = data::encode_prompt(files.tokenizer, prompt);
  WG_REQUIRE(
      std::ranges::max(start) < source.spec.vocab_size(),
      "--prompt has token id {}, and the model knows only {} ids; pass its own tokenizer with --tokenizer",
      std::ranges::max(start), source.spec.vocab_size());
  const data::Place place = prompt.empty() ? data::Place::start : data::Place::inside;

  data::StreamDecoder decoder(files.tokenizer, place);
  nn::GenerateOptions fitted = fit_generation(source, files, options);
  fitted.on_token = [&](int32_t id) {
    if (show) show(decoder.push(id));
    return !options.on_token || options.on_token(id);
  };
  std::vector<int32_t> ids =
      nn::generate(*build_to_generate(*this, source, options.use_cache), start, fitted);
  if (show) show(decoder.finish());
  return {files.tokenizer.decode(ids, place), std::move(ids)};
}

Chat Job::chat(const ChatOptions& options) const {
  ModelSource source = open_trained_model(*this);
  TokenizerSource files = trained_tokenizer(*this, source);
  require_tokenizer(source, files);
  warn_of_wrong_tokenizer(source, files);
  const int64_t known_ids = files.tokenizer.vocab_size();
  const std::shared_ptr<const data::ChatFormat> format = reading_of(*this, files, source).chat;
  WG_REQUIRE(format, "{}: {}", source.folder.string(), data::no_chat_format());
  if (files.tokenizer.vocab_size() > known_ids) {
    logging::warning("the model has never seen the tokens of the chat format {}; train it on chats first",
                     excerpt(format->name()));
  }
  const std::optional<std::string>& system = options.system;
  require_utf8(system.value_or(""), "--system");
  stop_at_end_of_turn(files, *format);
  try {
    if (system) format->prompt_ids({{{data::Role::system, *system}, {data::Role::user, "Hello"}}});
  } catch (const InputError& fault) {
    refuse("--system: the format takes no system message like this; the conversation {}", fault.what());
  }
  const nn::GenerateOptions generate = {.max_tokens = options.max_tokens,
                                        .sampling = {options.temperature, options.top_k, options.top_p},
                                        .seed = options.seed,
                                        .use_cache = options.use_cache};
  return {build_to_generate(*this, source, options.use_cache), files.tokenizer, *format, system,
          fit_generation(source, files, generate)};
}

}  // namespace wg::train
