// A run's model as a Hugging Face folder, with its tokenizer and settings.
#pragma once

#include <widegrad/apps/jobs/model_source.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::train {

/// Writes `model`, which `source` built. The tokenizer takes the place of `options.source`.
void export_model(const nn::LanguageModel& model, const ModelSource& source, const TokenizerSource& tokenizer,
                  const std::filesystem::path& folder, nn::ExportOptions options = {});

/// What an export remembers of its run, in config.json.
struct ExportedRun {
  std::optional<int64_t> seq_len, known_positions;
};
/// Empty for any other folder.
ExportedRun exported_run(const std::filesystem::path& folder);

}  // namespace wg::train
