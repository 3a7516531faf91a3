// What --model names: a preset, a Hugging Face folder, a run, or one checkpoint of a run.
#pragma once

#include <filesystem>
#include <optional>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>

namespace wg::train {

/// The model fact that says what a run started from: kRandomWeights, or a fingerprint of trained ones.
inline constexpr const char *kInitialWeightsFact = "initial_weights", *kRandomWeights = "random";
/// The fact of the layout that passes known_positions() on to a run that starts from such weights.
inline constexpr const char* kKnownPositionsFact = "known-positions";

struct ModelSource {
  nn::ModelSpec spec;
  std::filesystem::path folder;              ///< Empty for a preset.
  std::optional<OpenCheckpoint> checkpoint;  ///< For a run: its newest intact one.

  /// Makes the rest a frozen base. It comes from a LoRA run or use_adapter(), or has no weights and is new.
  std::optional<nn::Adapter> lora = {};
  std::filesystem::path adapter_folder = {};  ///< What use_adapter() read.
  std::filesystem::path base_folder = {};     ///< Overrides where a LoRA run says that its base is.
  int64_t stored_vocab_size = 0;              ///< Of the weights, once grow_vocabulary() has gone beyond it.

  /// A Hugging Face folder wins over the preset of the same name.
  static ModelSource open(const std::string& name);
  static ModelSource open_folder(const std::filesystem::path& path);
  /// The same for a model that has to have weights.
  static ModelSource open_trained(const std::filesystem::path& path);

  /// Ranks that open a live run at different moments find different checkpoints. Collective.
  void agree_on_checkpoint(dist::Communicator& communicator);

  /// Puts the PEFT adapter in `path` on the model. Its tokenizer, if it has one, becomes the model's.
  void use_adapter(const std::filesystem::path& path);
  /// Makes the vocabulary at least this large. build() gives each new token the mean of the old ones. With
  /// LoRA, which has to be set before, growing implies train_token_tables().
  void grow_vocabulary(int64_t size);
  /// With LoRA, lets the token embedding and the head train in full.
  void train_token_tables();

  /// True for a run whose checkpoints hold only an adapter.
  bool is_lora_run() const;
  bool is_preset() const { return folder.empty(); }
  bool has_weights() const;
  /// For a model that `widegrad train` made from random weights, in any number of runs and exports: the
  /// longest sequence that it has seen.
  std::optional<int64_t> known_positions() const;
  /// The sequence length that a run, or the run of an export, was trained on.
  std::optional<int64_t> trained_seq_len() const;
  /// The fingerprint of a run's tokenizer. Empty if it had none, or this is no run.
  std::string trained_tokenizer() const;

  /// `choice` if given, otherwise the model's own, otherwise bytes. A run's own rules outweigh `rules`.
  TokenizerSource tokenizer(const std::optional<std::filesystem::path>& choice,
                            data::Rules rules = data::Rules::current) const;
  /// The model, with its weights and its adapter if it has any. Refuses one too large for the device before
  /// allocating it.
  std::unique_ptr<nn::LanguageModel> build(nn::ModelOptions options) const;
  /// The same with the adapter added to the weights, which makes it the architecture's plain model.
  std::unique_ptr<nn::LanguageModel> build_merged(nn::ModelOptions options) const;
};

}  // namespace wg::train
