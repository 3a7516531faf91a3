// The manual's family of a program's own: the first Gemma.
#pragma once

#include <cmath>

#include <widegrad/nn/families/families.h>

namespace wg::testing {

inline void register_gemma() {
  nn::Family gemma = nn::families::like_llama().derive(
      "gemma", "GemmaForCausalLM",
      {{"head_dim", 256}, {"tie_word_embeddings", true}, {"attention_bias", false}});
  gemma.only = {{"hidden_act", {"gelu_pytorch_tanh"}}, {"use_bidirectional_attention", {false}}};
  gemma.base.activation = Activation::geglu;
  gemma.block = [](const nn::FamilyConfig& /*config*/, int64_t /*layer*/, nn::BlockOptions block) {
    block.norm.offset = true;
    return std::make_unique<nn::Block>(block);
  };
  gemma.ends = [](const nn::FamilyConfig& config, nn::DecoderOptions& model) {
    model.norm.offset = true;
    model.embedding_scale = std::sqrt(float(config.width));
  };
  nn::register_architecture(nn::family_architecture(gemma));
}

}  // namespace wg::testing
