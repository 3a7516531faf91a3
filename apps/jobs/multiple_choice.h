// Scores multiple-choice questions as lm-evaluation-harness does. Internal.
#pragma once

#include <widegrad/apps/data/questions.h>
#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/dist/communicator.h>
#include <widegrad/nn/language_model.h>

namespace wg::train {

struct ChoiceOptions {
  int64_t max_length = 0;       ///< Of the model's input. A longer prompt loses its start.
  int64_t tokens_per_pass = 0;  ///< The most in a forward pass, which has at least one choice.
};

struct ChoiceResult {
  double accuracy = 0;       ///< The share of questions whose likeliest choice is right.
  double accuracy_norm = 0;  ///< Likewise, by the log-likelihood for each character.
  double loss = 0;           ///< The mean over the right choices' tokens.
  int64_t targets = 0;       ///< The number of those.
};

/// Every rank calls it with the same questions, and gets the same result.
ChoiceResult evaluate_choices(nn::LanguageModel& model, const data::Tokenizer& tokenizer,
                              const std::vector<data::Question>& questions, dist::Communicator& communicator,
                              const ChoiceOptions& options);

}  // namespace wg::train
