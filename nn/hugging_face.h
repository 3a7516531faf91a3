// Reading and writing Hugging Face model folders. Gpt has the model types gpt2, llama, mistral, qwen2 and
// qwen3, and other architectures those of their HfMapping.
#pragma once

#include <filesystem>
#include <map>

#include <widegrad/nn/gpt.h>

namespace wg::nn {

class ModelSpec;

/// The folder that holds the files: `path` itself or, for a `models--ORG--NAME` folder of the hub's cache,
/// the snapshot of its main branch. The functions below do this themselves.
std::filesystem::path resolve_hf_folder(const std::filesystem::path& path);

/// Reads config.json. A field that changes the mathematics is honoured or refused by name.
GptConfig read_hf_config(const std::filesystem::path& folder);
/// The same from the file's text, which `source` names in errors.
GptConfig parse_hf_config(std::string_view text, std::string_view source = "config.json");

/// The same for any registered architecture. A "model_type" that is an architecture's own name, and in no
/// mapping, marks a file whose other keys are that architecture's config.
ModelSpec read_hf_spec(const std::filesystem::path& folder);

/// False for a folder with no weights at all. Refuses one whose weights are incomplete or in another format.
bool has_hf_weights(const std::filesystem::path& folder);

/// Writes the folder's weights into the parameters in place, converting any float dtype. A missing, unknown
/// or misshapen tensor is refused by name, before anything is changed.
void load_hf_weights(Gpt& model, const std::filesystem::path& folder);
void load_hf_weights(LanguageModel& model, const ModelSpec& spec, const std::filesystem::path& folder);

/// The folder's model, with its weights. Refuses a folder that has none: to train that model from scratch,
/// construct a Gpt from read_hf_config().
Gpt load_hf_model(const std::filesystem::path& folder, GptOptions options = {});

/// The ids that end a text, from generation_config.json or else config.json. Empty if neither says.
std::vector<int32_t> read_hf_stop_ids(const std::filesystem::path& folder);

/// Copies those of config.json and the tokenizer, chat template and generation files that `from` has, so that
/// `to` can stand in for it as a tokenizer's folder, in read_hf_stop_ids() and as ExportOptions::source.
void copy_hf_companions(const std::filesystem::path& from, const std::filesystem::path& to);

struct ExportOptions {
  /// The folder whose tokenizer files, generation settings and special token ids go along. May be empty.
  std::filesystem::path source;
  /// The default is the model's.
  std::optional<DType> dtype;
  /// Any text that identifies the run. An earlier export with the same, if not empty, is replaced.
  std::string origin;
  /// Replaces an earlier export of any origin.
  bool overwrite = false;
  /// If not empty, the names and contents of the files that go along, in place of those of `source`.
  std::map<std::string, std::string> files;
};

/// Writes a folder that transformers loads. It replaces the files of an earlier export as `options` allow,
/// and no others. Refuses a model that is none of the five types, or has layers of your own.
void export_hf_model(const Gpt& model, const std::filesystem::path& folder,
                     const ExportOptions& options = {});
/// The same for what `spec` built. Refuses an architecture that has no HfMapping.
void export_hf_model(const LanguageModel& model, const ModelSpec& spec, const std::filesystem::path& folder,
                     const ExportOptions& options = {});

}  // namespace wg::nn
