// Adding tokens to a trained model of any architecture.
#pragma once

#include <widegrad/nn/architecture.h>

namespace wg::nn {

/// The names of the parameters that grow with the vocabulary: embeddings, and a head that is not tied.
std::vector<std::string> token_tables(const ModelSpec& spec);

/// Fills `model` from the weights of `stored`, which is the same model with fewer tokens. `load` writes them
/// into the model of that size that it is given, which shares the memory. Each new token gets the mean of the
/// old ones.
void load_with_new_tokens(LanguageModel& model, const ModelSpec& stored,
                          const std::function<void(LanguageModel&)>& load);

}  // namespace wg::nn
