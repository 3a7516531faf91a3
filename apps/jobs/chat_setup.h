// Choosing a model's chat format, and fitting its tokenizer to that.
#pragma once

#include <widegrad/apps/data/chat/format.h>
#include <widegrad/apps/jobs/model_source.h>

namespace wg::train {

/// `choice` names a built-in format or a JSON file. If it is empty, the format is the one that the
/// tokenizer's template is known to match, or null.
///
/// `source` then stops at the format's end of turn. If its template is another, it gets the format's, and any
/// special tokens that it lacks.
std::shared_ptr<const data::ChatFormat> set_up_chat(TokenizerSource& source, const std::string& choice = "");

/// The same, and `model` gets room for the tokens that were added. Give it its LoRA adapter first.
std::shared_ptr<const data::ChatFormat> set_up_chat(ModelSource& model, TokenizerSource& source,
                                                    const std::string& choice = "");

}  // namespace wg::train
