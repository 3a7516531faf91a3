// How Hugging Face spells a Gpt's config and weights. Internal: it is not part of the stable API.
#pragma once

#include <array>
#include <map>

#include <widegrad/core/json.h>
#include <widegrad/nn/gpt.h>

namespace wg::nn::detail {

inline constexpr const char* kHfConfig = "config.json";
inline constexpr const char* kHfGenerationConfig = "generation_config.json";
inline constexpr const char* kHfWeights = "model.safetensors";
inline constexpr const char* kHfIndex = "model.safetensors.index.json";
inline constexpr const char* kHfHead = "lm_head.weight";

/// The files beside the weights that go wherever a model goes.
inline constexpr std::array kHfCompanions = {"tokenizer.json",
                                             "tokenizer_config.json",
                                             "special_tokens_map.json",
                                             "added_tokens.json",
                                             "vocab.json",
                                             "merges.txt",
                                             "tokenizer.model",
                                             "chat_template.jinja",
                                             "chat_template.json",
                                             kHfGenerationConfig,
                                             kHfConfig};

enum class HfFamily { gpt2, llama, qwen2, qwen3 };

/// The model type that can express a resolved config. Refuses a mix of features that none has.
HfFamily hf_family(const GptConfig& config);

/// The text of config.json. `extra` holds further keys.
std::string hf_config_text(const GptConfig& config, DType dtype, std::map<std::string, Json> extra);

/// What the names of all tensors but the head start with, unless the model was saved without its head.
std::string hf_prefix(HfFamily family);

/// A tensor as Hugging Face stores it.
struct HfTensor {
  std::string name;
  Tensor view;  ///< Of one of the model's parameters: some of its rows, or its transpose.
};

/// Every tensor of the model's type, the token embedding first. A tied head is not among them.
std::vector<HfTensor> hf_tensors(const Gpt& model);

}  // namespace wg::nn::detail
