// How Hugging Face spells a Gpt's config and weights. Internal: it is not part of the stable API.
#pragma once

#include <array>
#include <map>

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/gpt.h>

namespace wg::nn::detail {

inline constexpr const char* kHfConfig = "config.json";
inline constexpr const char* kHfGenerationConfig = "generation_config.json";
inline constexpr const char* kHfWeights = "model.safetensors";
inline constexpr const char* kHfIndex = "model.safetensors.index.json";
inline constexpr const char* kHfHead = "lm_head.weight";

/// A key of config.json that goes along from ExportOptions::files.
inline constexpr const char* kHfRunKey = "widegrad_run";

inline constexpr std::array kHfTokenIds = {"bos_token_id", "eos_token_id", "pad_token_id"};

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

enum class HfFamily { gpt2, llama, qwen2, qwen3, mistral };

/// The model type that can express a resolved config. Refuses a mix of features that none has.
HfFamily hf_family(const GptConfig& config);

std::vector<std::string> hf_model_types();

/// config.json both ways, without its dtype and special tokens.
GptConfig read_hf_fields(const Json& json);
Json hf_fields(const GptConfig& config);

/// As HfMapping::tensors.
std::vector<HfTensor> hf_tensors(const LanguageModel& model, const GptConfig& config);

/// The architecture's mapping. Refuses one that has none, saying that it cannot `purpose`.
const HfMapping& require_hf_mapping(const ModelSpec& spec, std::string_view purpose);
/// What that mapping makes of `model`. Refuses to leave out any of its weights.
std::vector<HfTensor> all_hf_tensors(const LanguageModel& model, const ModelSpec& spec);

}  // namespace wg::nn::detail
