// What a LoRA run records of its adapter and of its base, whose weights it does not hold.
#pragma once

#include <widegrad/apps/jobs/model_source.h>

namespace wg::train {

/// The base of an adapter.
struct LoraBase {
  /// Of every stored weight, wherever they lie. For a base without any, it names the seed that draws them.
  std::string fingerprint;
  std::filesystem::path folder;  ///< Absolute, and empty for a base that is drawn.

  /// A LoRA run's, as it records it. Otherwise `source` is the base, and its weights are read in full, or
  /// drawn from `seed` if it has none.
  static LoraBase of(const ModelSource& source, uint64_t seed = 0);
  /// For PEFT: ORG/NAME if it lies in the hub's cache, and otherwise the folder.
  std::string name() const;
};

/// Makes a Trainer with these options keep only the adapter of `source`, with what it takes to find the rest.
void record_lora(Options& options, const ModelSource& source);

/// If the base of `source` is a run's checkpoint, puts a file into it, which keeps that run from removing it.
void pin_base(const ModelSource& source);

namespace detail {
/// None for the run of a whole model.
std::optional<nn::LoraConfig> lora_config_of(const Checkpoint& checkpoint);
std::string recorded_base(const Checkpoint& checkpoint);
/// The seed from which a LoRA run drew its base, if it did.
std::optional<uint64_t> base_seed(const Checkpoint& checkpoint);
/// The base of a LoRA run that has stored weights. Refuses any other than the one that it was trained on.
ModelSource open_base(const ModelSource& run);
}  // namespace detail

}  // namespace wg::train
