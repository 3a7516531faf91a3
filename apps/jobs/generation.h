// What sample(), chat(), answer() and evaluate() share to generate. Internal.
#pragma once

#include <widegrad/apps/data/prompts.h>
#include <widegrad/apps/jobs/open_job.h>

namespace wg::train {

/// `options` with the model's stop ids, and its vocabulary and window unless they are given.
nn::GenerateOptions fit_generation(const ModelSource& source, const TokenizerSource& tokenizer,
                                   nn::GenerateOptions options);
std::unique_ptr<nn::LanguageModel> build_to_generate(const Job& job, const ModelSource& source,
                                                     bool use_cache);

/// The prompts of these files, as the job reads them. If any is a chat, its tokenizer then stops at the end
/// of a turn.
std::vector<data::Prompt> prompts_of(OpenJob& open, const std::vector<data::DataFile>& files);
/// Calls `take` with the reply to each, in order. `memory` is what is free on the model's device.
void draw_replies(const OpenJob& open, nn::LanguageModel& model, std::span<const data::Prompt> prompts,
                  const nn::GenerateOptions& options, int64_t memory, bool verbose,
                  const std::function<void(const Reply&)>& take);
/// For Score::Matches.
bool is_expected(const Reply& reply);

}  // namespace wg::train
