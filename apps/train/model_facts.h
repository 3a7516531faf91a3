// How a checkpoint describes a model of any architecture, so that it can be built again from the run alone.
#pragma once

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/nn/architecture.h>

namespace wg::train {

/// Options::model_facts for what `spec` builds. With them, and TokenizerSource::save_in_run(), the commands
/// of any program that has the architecture read a run that your own Trainer made.
Facts model_facts(const nn::ModelSpec& spec, const data::Tokenizer& tokenizer = {});

/// The model of a run, a checkpoint or a Hugging Face folder, with its weights.
std::unique_ptr<nn::LanguageModel> load_model(const std::filesystem::path& folder,
                                              const nn::ModelOptions& options = {});

namespace detail {
/// The keys and values that the facts hold for `architecture`.
Json::Members config_in(const Facts& facts, const std::string& architecture, const std::string& source);

/// The model that such facts describe. Refuses one that this program cannot build. `source` names the facts.
nn::ModelSpec model_spec_of(const Facts& facts, const std::string& source);

/// Where options.model_facts describe a model, adds the fact of which layers of `model` differ from it, and
/// what earlier runs mean that lack that fact or the architecture's name.
void note_custom_layers(Options& options, const nn::Module& model);

/// Adds, at their defaults, the keys that such facts lack because an earlier release stored them.
void complete_model_facts(Facts& facts, const std::string& source);
}  // namespace detail

}  // namespace wg::train
