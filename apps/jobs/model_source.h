// What --model names: a preset, a Hugging Face folder or ORG/NAME, a run, or one checkpoint of a run.
#pragma once

#include <filesystem>
#include <optional>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/apps/run/record.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>

namespace wg::train {

struct ModelSource {
  nn::ModelSpec spec;
  std::filesystem::path folder;              ///< Empty for a preset.
  std::optional<OpenCheckpoint> checkpoint;  ///< For a run: its newest intact one.
  RunRecord record = {};                     ///< A run's. An export keeps its lengths.

  /// Makes the rest a frozen base. It comes from a LoRA run or use_adapter(), or has no weights and is new.
  std::optional<nn::Adapter> lora = {};
  std::filesystem::path adapter_folder = {};  ///< What use_adapter() read.
  std::filesystem::path base_folder = {};     ///< Overrides where a LoRA run says that its base is.
  int64_t stored_vocab_size = 0;              ///< Of the weights, once grow_vocabulary() has gone beyond it.

  /// A Hugging Face folder wins over the preset of the same name. An adapter that lies in it is put on.
  static ModelSource open(const std::string& name);
  /// The same for a model that has to have weights.
  static ModelSource open_trained(const std::filesystem::path& name);
  /// What a folder holds, but for such an adapter.
  static ModelSource open_folder(const std::filesystem::path& path);

  /// Ranks that open a live run at different moments find different checkpoints. Collective.
  void agree_on_checkpoint(dist::Communicator& communicator);

  /// Puts the PEFT adapter in `path` on the model. Its tokenizer, if it has one, becomes the model's.
  void use_adapter(const std::filesystem::path& name);
  /// Makes the vocabulary at least this large. build() gives each new token the mean of the old ones.
  void grow_vocabulary(int64_t size);
  /// With LoRA, lets the token embedding and the head train in full.
  void train_token_tables();
  /// With LoRA, lets their rows for these tokens train.
  void train_token_rows(const std::vector<int32_t>& ids);

  bool is_preset() const { return folder.empty(); }
  bool has_weights() const;
  void require_weights() const;

  /// `choice` if given, otherwise the model's own, otherwise bytes.
  TokenizerSource tokenizer(const std::optional<std::filesystem::path>& choice) const;
  /// The model, with its weights and its adapter if it has any. Refuses one too large for the device before
  /// allocating it.
  std::unique_ptr<nn::LanguageModel> build(nn::ModelOptions options) const;
  /// The same with the adapter added to the weights, which makes it the architecture's plain model.
  std::unique_ptr<nn::LanguageModel> build_merged(nn::ModelOptions options) const;
};

/// The model of a run, a checkpoint or a Hugging Face folder, with its weights, in evaluation mode.
std::unique_ptr<nn::LanguageModel> load_model(const std::filesystem::path& folder,
                                              const nn::ModelOptions& options = {});

}  // namespace wg::train
