// Reading and writing Hugging Face model folders. An architecture has the model types of its HfMapping.
#pragma once

#include <filesystem>
#include <map>

#include <widegrad/nn/gpt.h>

namespace wg::nn {

class ModelSpec;

/// The folder that holds the files: `path` itself or, for a `models--ORG--NAME` folder of the hub's cache,
/// the snapshot of its main branch. The functions below do this themselves.
std::filesystem::path resolve_hf_folder(const std::filesystem::path& path);

/// Reads config.json, for any registered architecture. A field that changes the mathematics is honoured or
/// refused by name. A "model_type" that is an architecture's own name, and in no mapping, marks a file whose
/// other keys are that architecture's config.
ModelSpec read_hf_spec(const std::filesystem::path& folder);

/// False for a folder with no weights at all. Refuses one whose weights are incomplete or in another format.
bool has_hf_weights(const std::filesystem::path& folder);

/// Writes the folder's weights into the parameters in place, converting any float dtype. A missing, unknown
/// or misshapen tensor is refused by name, before anything is changed.
void load_hf_weights(LanguageModel& model, const ModelSpec& spec, const std::filesystem::path& folder);

/// The folder's model, with its weights, if it is a Gpt. Refuses a folder that has none: to train that model
/// from scratch, build what read_hf_spec() gives.
Gpt load_hf_model(const std::filesystem::path& folder, ModelOptions options = {});

/// The ids that end a text, from generation_config.json or else config.json. Empty if neither says.
std::vector<int32_t> read_hf_stop_ids(const std::filesystem::path& folder);

struct ExportOptions {
  /// The default is the model's.
  std::optional<DType> dtype;
  /// Any text that identifies the model. An earlier export with the same, if not empty, is replaced.
  std::string origin;
  /// Replaces an earlier export of any origin.
  bool overwrite = false;
  /// The names and contents of the files that go along, such as the tokenizer's. A config.json among them
  /// gives the special token ids.
  std::map<std::string, std::string> files;
  /// The folder that the model came from. Its other parts, such as a vision tower, are copied unchanged.
  /// Without any, a model that came wrapped is exported as a text model alone.
  std::filesystem::path other_parts = {};
};

/// Writes a folder that transformers loads. It replaces the files of an earlier export as `options` allow,
/// and no others. Refuses an architecture that has no HfMapping, a model that is not what `spec` builds, and
/// a folder that is a LoRA run's base or is named like a single file.
void export_hf_model(const LanguageModel& model, const ModelSpec& spec, const std::filesystem::path& folder,
                     const ExportOptions& options = {});

}  // namespace wg::nn
