// Architectures: the kinds of model that a program can build from a config, by name.
#pragma once

#include <widegrad/core/json.h>
#include <widegrad/nn/gpt_config.h>
#include <widegrad/nn/language_model.h>

namespace wg::nn {

/// A tensor as Hugging Face stores it.
struct HfTensor {
  std::string name;
  Tensor view;  ///< Of one of the model's parameters or buffers: all of it, some rows, or a transpose.
};

/// How transformers spells an architecture's models, which lets them be read from its folders and exported.
struct HfMapping {
  std::vector<std::string> model_types;
  /// From config.json to the architecture's config, and back. Either refuses what it cannot express.
  std::function<Json(const Json&)> read_config, write_config;
  /// Every tensor of a model with this config, the token embedding first. A tied head is not among them.
  std::function<std::vector<HfTensor>(const LanguageModel&, const Json& config)> tensors;
  /// Optional: what an export's files have for one of those, where that is not what transformers' model has.
  std::function<std::vector<HfTensor>(HfTensor, const Json& config)> as_stored = {};
  /// Modules that a folder may hold beside the model, such as "vision_tower". They go along to an export.
  std::vector<std::string> other_parts = {};
};

struct Architecture {
  /// Lower-case letters, digits, '-' and '_'. It is stored with the weights, so it must not change.
  std::string name;
  /// Every key of the config, "vocab_size" and "context_length" among them, with its value where a preset, a
  /// file or a stored config lacks it.
  Json::Members defaults;
  /// Names for ModelSpec::preset(), each with the values that differ from the defaults.
  std::vector<std::pair<std::string, Json::Members>> presets;
  /// It is also called under ShapesOnly, so it should keep no tensor outside the model.
  std::function<std::unique_ptr<LanguageModel>(const Json& config, const ModelOptions&)> build;
  /// Optional: fills in values that follow from others.
  std::function<Json(const Json&)> resolve = {};
  std::optional<HfMapping> hugging_face = {};
};

/// Refuses a name, a preset or a model type that is taken. Call it before other threads use architectures.
void register_architecture(Architecture architecture);
/// "gpt", which is nn::Gpt, the library's other families, and then those that were registered.
const std::deque<Architecture>& architectures();
bool is_built_in(const Architecture& architecture);
/// Null if there is none of that name.
const Architecture* find_architecture(std::string_view name);

/// An architecture and a complete config for it: all that it takes to build a model again.
class ModelSpec {
 public:
  ModelSpec(const GptConfig& config = {});
  /// Refuses an unknown architecture or key. `source` names the config in errors.
  ModelSpec(std::string_view architecture, const Json::Members& config,
            const std::string& source = "model config");
  /// A preset of any architecture.
  static ModelSpec preset(std::string_view name);
  static std::vector<std::string> preset_names();

  const Architecture& architecture() const { return *architecture_; }
  const Json& config() const { return config_; }
  int64_t vocab_size() const { return config_["vocab_size"].as_integer(1, GptConfig::kMaxVocabSize); }
  int64_t context_length() const {
    return config_["context_length"].as_integer(1, GptConfig::kMaxContextLength);
  }
  /// A copy with one value changed.
  ModelSpec with(const std::string& key, const Json& value) const;
  /// A copy with several changed. Values that followed from others, as an MLP's width may, follow again.
  ModelSpec changed(const Json::Members& changes, const std::string& source = "model config") const;

  std::unique_ptr<LanguageModel> build(const ModelOptions& options = {}) const;
  /// The model with shapes and no values. It takes no memory and leaves the random sequence alone.
  std::unique_ptr<LanguageModel> outline() const;
  /// Refuses at once weights that, made as build_options() says, would fill the memory a layer at a time.
  void require_weights_fit() const;
  /// The dotted names of the layers in which `model` differs from what build() makes, dropout and fp8 aside.
  /// For a model of another class, it is "all".
  std::vector<std::string> custom_layers(const Module& model) const;

 private:
  const Architecture* architecture_;
  Json config_;
};

/// One line: the model's details(), or else the architecture's name and the config.
std::string describe(const ModelSpec& spec);

/// The config of a spec whose architecture is "gpt". Refuses any other.
GptConfig gpt_config(const ModelSpec& spec);

namespace detail {
Architecture gpt_architecture();
}

}  // namespace wg::nn
