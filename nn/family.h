// Family: a model type of Hugging Face's, as its config's keys, its tensors' names and its block. Each of the
// library's is a file in families/.
#pragma once

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/config_keys.h>
#include <widegrad/nn/gpt.h>

namespace wg::nn {

/// A family's config. The keys that a GptConfig has too go by its names, and are also its fields here.
struct FamilyConfig : GptConfig, ConfigKeys {
  /// Checks "layer_types", each of which is "full_attention" or `other`, or fills it in by `is_other`. The
  /// type "sliding_attention" has the window, and any "local_rope_theta" and "local_rope_scaling".
  void settle_layer_types(const std::string& other, const std::function<bool(int64_t layer)>& is_other);
  bool is_full_attention(int64_t layer) const;
  /// The list under `key`. Refuses one that has no value for each layer.
  std::vector<Json> per_layer(const std::string& key) const;
};

/// A model type that has the family's model as its "text_config", beside a vision tower.
struct Wrapper {
  std::string type;
  bool ties_embeddings = false;  ///< If neither config says.
  /// Its files have "language_model.model.norm" and "language_model.lm_head", and not
  /// "model.language_model.norm" and "lm_head".
  bool head_inside = false;
};

struct Family {
  std::string type;         ///< config.json's "model_type", and the architecture's name.
  std::string model_class;  ///< For its "architectures".

  /// The keys of config.json that it honours, with transformers' defaults. Others go along to an export.
  std::map<std::string, Json> keys = {};
  /// Those of them that are kept in "rope_parameters".
  std::vector<std::string> rope_keys = {};
  /// Keys that are refused with any other value than these. The first is the default.
  std::map<std::string, std::vector<Json>> only = {};
  /// What no key decides.
  GptConfig base = {};

  /// transformers' name for each layer, by its name within its block, or within the model. In place of a
  /// layer there may be a parameter, or each part of a packed projection, as "mlp.up.gate".
  std::map<std::string, std::string> names = {};
  std::string model_name = "model", blocks_name = "layers";
  bool transposed = false;     ///< The blocks' matrices are stored as [in, out].
  bool experts_apart = false;  ///< Published files have each expert's matrices, and not the stacks.
  std::optional<Wrapper> wrapper = {};
  std::vector<std::string> other_parts = {};  ///< As in HfMapping.

  std::vector<std::pair<std::string, Json::Members>> presets = {};  ///< As in Architecture.

  // Each of these is optional.

  /// From a config.json's own spellings to `keys`, and back.
  std::function<void(ConfigKeys&)> read = {}, write = {};
  /// Checks a config, and fills in what follows from other keys.
  std::function<void(FamilyConfig&)> settle = {};
  /// Makes a block, given what the GptConfig would make of it.
  std::function<std::unique_ptr<Block>(const FamilyConfig&, int64_t layer, BlockOptions)> block = {};
  /// Changes what comes before and after the blocks.
  std::function<void(const FamilyConfig&, DecoderOptions&)> ends = {};

  /// A copy under other names, with these keys added or their defaults changed.
  Family derive(std::string new_type, std::string new_class,
                const std::map<std::string, Json>& new_keys) const;
  /// Adds or changes names.
  void name(const std::map<std::string, std::string>& new_names);
};

/// For register_architecture().
Architecture family_architecture(Family family);

}  // namespace wg::nn
