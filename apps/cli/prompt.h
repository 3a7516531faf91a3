// Turning a user's flags and prompt into what nn::generate() needs for a stored model.
#pragma once

#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/nn/generate.h>

namespace wg::cli {

/// The flags of a command that generates. `options` starts with their defaults.
struct GenerateFlags {
  nn::GenerateOptions options = {};
  RecipeFlags precision = {"fp32"};
  bool no_cache = false;

  void declare(Flags& flags);
  nn::GenerateOptions asked() const;
  std::unique_ptr<nn::LanguageModel> build(const train::ModelSource& source, Device device) const;
};

/// `options` with the model's stop ids, vocabulary and window.
nn::GenerateOptions fit_generation(const train::ModelSource& source, const train::TokenizerSource& tokenizer,
                                   nn::GenerateOptions options);

struct Prompt {
  data::Tokenizer tokenizer;
  std::vector<int32_t> ids;  ///< At least one, also for an empty text.
  nn::GenerateOptions options;
  data::Place place;  ///< Of the tokens that follow, for decoding them.
};

/// `choice` names a tokenizer to use in place of the model's own.
Prompt prepare_prompt(const train::ModelSource& source, const std::optional<std::filesystem::path>& choice,
                      const std::string& text, nn::GenerateOptions options);

}  // namespace wg::cli
