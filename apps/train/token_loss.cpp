#include <widegrad/apps/data/packing.h>
#include <widegrad/apps/train/token_loss.h>

namespace wg::train {

LossFunction token_loss(nn::LanguageModel& model) {
  return [&model](const data::Batch& batch) {
    const bool packed = batch.fields.contains(data::kDocumentsField);
    WG_REQUIRE(!packed || model.supports_documents(),
               "the model cannot keep apart the records that share a row; give it one record to a row with "
               "SourceOptions::shares_rows, or use --packing stream");
    return model.loss(batch.inputs, batch.targets, Reduction::sum,
                      packed ? Documents(batch.field(data::kDocumentsField)) : Documents());
  };
}

}  // namespace wg::train
