// The files of a Hugging Face folder, and the ways in which they name tensors. Internal: it is not part of
// the stable API.
#pragma once

#include <array>
#include <set>

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/stored_weight.h>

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
                                             "preprocessor_config.json",
                                             "processor_config.json",
                                             "video_preprocessor_config.json",
                                             kHfGenerationConfig,
                                             kHfConfig};

/// Those of them that go with a vision tower, whatever the tokenizer.
inline bool is_processor_file(std::string_view name) { return name.ends_with("processor_config.json"); }

/// The files that hold a folder's weights. None if it has no weights, and refuses weights in another format.
std::set<std::filesystem::path> hf_weight_files(const std::filesystem::path& folder);

/// A config.json with the special token ids of its "text_config", where it has none of its own.
Json with_text_ids(const Json& config);

/// A tensor's name in a text model that stands alone, from any of its names under a wrapper.
std::string text_model_name(std::string_view name);
/// Each expert's matrices if it is a stack of them, and otherwise the tensor itself.
std::vector<HfTensor> experts_apart(const HfTensor& tensor);

/// Whether the name is within one of the mapping's other_parts.
bool is_other_part(const HfMapping& mapping, std::string_view name);
/// Those tensors of a folder.
std::vector<StoredWeight> other_tensors(const HfMapping& mapping, const std::filesystem::path& folder);
/// How a file declares them.
std::vector<TensorSpec> specs_of(const std::vector<StoredWeight>& tensors);
/// Copies them bit for bit.
void write_stored(SafetensorsWriter& writer, const std::vector<StoredWeight>& tensors);

/// The architecture's mapping. Refuses one that has none, saying that it cannot `purpose`.
const HfMapping& require_hf_mapping(const ModelSpec& spec, std::string_view purpose);
/// What that mapping makes of `model`. Refuses to leave out any of its weights.
std::vector<HfTensor> all_hf_tensors(const LanguageModel& model, const ModelSpec& spec);

}  // namespace wg::nn::detail
