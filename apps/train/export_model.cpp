#include <widegrad/apps/train/export_model.h>

namespace wg::train {

void export_model(const nn::LanguageModel& model, const ModelSource& source, const TokenizerSource& tokenizer,
                  const std::filesystem::path& folder, nn::ExportOptions options) {
  options.source.clear();
  if (tokenizer.has_files()) options.files = tokenizer.files();
  nn::export_hf_model(model, source.spec, folder, options);
}

}  // namespace wg::train
