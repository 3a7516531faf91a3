// How a checkpoint describes a model, so that it can be built again from the run alone.
#pragma once

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/nn/architecture.h>

namespace wg::train {

/// Options::model_facts for what `spec` builds. With them, and TokenizerSource::save_in_run(), the commands
/// of any program that has the architecture read a run that your own Trainer made.
Facts model_facts(const nn::ModelSpec& spec, const data::Tokenizer& tokenizer = {});
/// The same for an nn::Gpt.
inline Facts gpt_facts(const nn::GptConfig& config, const data::Tokenizer& tokenizer = {}) {
  return model_facts(config, tokenizer);
}

/// Tells trained weights from others of the same shape, by some evenly spread stretches of each parameter,
/// rounded to `dtype`.
std::string weights_fingerprint(const std::vector<NamedParameter>& parameters, DType dtype = DType::fp32,
                                int64_t stretches = 1);

namespace detail {
/// Where `facts` describe a model, adds the fact of which layers of `model` differ from it.
void note_custom_layers(Facts& facts, const nn::Module& model);
}  // namespace detail

}  // namespace wg::train
