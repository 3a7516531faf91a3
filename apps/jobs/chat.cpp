#include <algorithm>
#include <utility>

#include <widegrad/apps/jobs/chat.h>
#include <widegrad/apps/text/jinja_process.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::train {

Chat::Chat(std::unique_ptr<nn::LanguageModel> model, data::Tokenizer tokenizer, data::ChatFormat format,
           const std::optional<std::string>& system, nn::GenerateOptions options)
    : model_(std::move(model)),
      generator_(*model_),
      tokenizer_(std::move(tokenizer)),
      format_(std::move(format)),
      options_(std::move(options)),
      window_(options_.window > 0 ? options_.window : model_->context_length()) {
  if (system) messages_.push_back({data::Role::system, *system});
}

Answer Chat::answer(std::string question, const ShowText& show) {
  require_utf8(question, "the question");
  std::vector<data::Message> messages = messages_;
  messages.push_back({data::Role::user, std::move(question)});
  const std::vector<int32_t> prompt = fitting_prompt(messages);
  nn::GenerateOptions options = options_;
  options.max_tokens = std::min(options.max_tokens, window_ - std::ssize(prompt));

  data::StreamDecoder decoder(tokenizer_);
  std::string text;
  size_t shown = 0;
  // The format puts that there again.
  const std::string& answer_start = format_.answer_start();
  const auto content = [&] {
    return std::string_view(text).substr(text.starts_with(answer_start) ? answer_start.size() : 0);
  };
  const auto show_rest = [&] {
    if (show) show(content().substr(std::exchange(shown, content().size())));
  };
  options.on_token = [&](int32_t id) {
    text += decoder.push(id);
    if (!answer_start.starts_with(text)) show_rest();
    return !options_.on_token || options_.on_token(id);
  };
  const std::vector<int32_t> ids = generator_.generate(prompt, options);
  text += decoder.finish();
  show_rest();
  messages.push_back({data::Role::assistant, std::string(content())});
  messages_ = std::move(messages);
  ++options_.seed;
  return {.text = messages_.back().content,
          .ids = ids,
          .stopped = std::ssize(ids) < options.max_tokens,
          .prompt_tokens = std::ssize(prompt),
          .cached_tokens = generator_.reused()};
}

/// Forgets the oldest rounds until the answer has room. The system message stays.
std::vector<int32_t> Chat::fitting_prompt(std::vector<data::Message>& messages) const {
  const int64_t first = messages[0].role == data::Role::system ? 1 : 0;
  for (int64_t forgotten = 0;; ++forgotten) {
    std::vector<int32_t> prompt;
    try {
      prompt = format_.prompt_ids({messages});
    } catch (const data::TemplateError&) {
      throw;
    } catch (const InputError& fault) {
      refuse("the conversation {}", fault.what());
    }
    if (std::ssize(prompt) + std::min(options_.max_tokens, window_ / 4) > window_ &&
        std::ssize(messages) > first + 1) {
      messages.erase(messages.begin() + first, messages.begin() + first + 2);
      continue;
    }
    WG_REQUIRE(std::ssize(prompt) < window_,
               "the turn makes a prompt of {}, and the model sees at most {} with its answer",
               format_count(std::ssize(prompt), "token"), window_);
    if (forgotten > 0)
      logging::warning("the model sees at most {} tokens, so it forgets the oldest {}", window_,
                       format_count(forgotten, "round"));
    return prompt;
  }
}

}  // namespace wg::train
