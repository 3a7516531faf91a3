// A conversation with a job's model: see Job::chat().
#pragma once

#include <widegrad/apps/jobs/job.h>
#include <widegrad/apps/text/chat_format.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::train {

struct Answer {
  std::string text;
  std::vector<int32_t> ids;
  bool stopped = false;  ///< The model ended its turn. Otherwise it ran out of tokens, or of what it can see.
  int64_t prompt_tokens = 0, cached_tokens = 0;
};

/// The turns so far, and the model that goes on from them with one KV cache.
class Chat {
 public:
  /// When the conversation outgrows the model, its oldest rounds are forgotten. A refusal changes nothing.
  Answer answer(std::string question, const ShowText& show = {});
  const std::vector<data::Message>& messages() const { return messages_; }

 private:
  friend struct Job;
  Chat(std::unique_ptr<nn::LanguageModel> model, data::Tokenizer tokenizer, data::ChatFormat format,
       const std::optional<std::string>& system, nn::GenerateOptions options);
  std::vector<int32_t> fitting_prompt(std::vector<data::Message>& messages) const;

  std::unique_ptr<nn::LanguageModel> model_;
  nn::Generator generator_;
  data::Tokenizer tokenizer_;
  data::ChatFormat format_;
  nn::GenerateOptions options_;
  int64_t window_;
  std::vector<data::Message> messages_;
};

}  // namespace wg::train
