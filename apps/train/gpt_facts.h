// How a checkpoint describes a Gpt, so that the model can be built again from the run alone.
#pragma once

#include <optional>

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/nn/gpt_config.h>

namespace wg::train {

/// Options::model_facts for a Gpt. With them, and TokenizerSource::save_in_run(), `widegrad sample`, `eval`
/// and `export` read a run that your own program trained, unless it has layers of your own: see
/// model_facts.h.
Facts gpt_facts(const nn::GptConfig& config, const data::Tokenizer& tokenizer = {});

/// The config in such facts; none if they describe no Gpt. `source` names them in errors.
std::optional<nn::GptConfig> gpt_config_of(const Facts& facts, const std::string& source);

}  // namespace wg::train
