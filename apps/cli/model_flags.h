// The flags that choose a model and its LoRA adapter.
#pragma once

#include <widegrad/apps/cli/flags.h>
#include <widegrad/apps/jobs/model_source.h>

namespace wg::cli {

/// --adapter and --base.
struct AdapterFlags {
  std::optional<std::filesystem::path> adapter, base;

  void declare(Flags& flags);
  void apply(train::ModelSource& source) const;
};

/// --model and those two, for a command that runs a trained model.
struct ModelFlags {
  std::filesystem::path folder;
  AdapterFlags adapter;

  void declare(Flags& flags);
  train::ModelSource open() const;
};

/// --lora-rank and its companions, with --adapter and --base, for a command that trains.
struct LoraFlags {
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  std::optional<float> dropout;
  std::vector<std::string> targets;
  bool embeddings = false;
  AdapterFlags adapter;

  void declare(Flags& flags);
  /// Gives `source` a new adapter, or refuses flags that contradict the one that it has.
  void apply(train::ModelSource& source) const;
};

}  // namespace wg::cli
