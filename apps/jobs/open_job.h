// A job with its models and tokenizer opened, and the settings that follow from them. Internal.
#pragma once

#include <widegrad/apps/data/data_files.h>
#include <widegrad/apps/jobs/job_record.h>
#include <widegrad/apps/jobs/model_source.h>
#include <widegrad/apps/jobs/rules.h>

namespace wg::train {

struct OpenJob : RecalledJob {
  enum class Purpose {
    train,
    plan,      ///< As for training, but the tokenizer is read only if the job chooses one or a chat format.
    evaluate,  ///< Of the job's trained model.
  };

  /// Refuses what it can without a device or other ranks.
  OpenJob(Job asked, Purpose purpose);

  /// For its trained model: the files at `paths`, which the job then reads as its run read its own, where
  /// that suits them.
  std::vector<data::DataFile> read_as_trained(const Paths& paths, bool verbose);
  bool is_dpo() const { return job.objective_kind == ObjectiveKind::dpo; }

  /// Ranks that open a live run at different moments find different checkpoints. Collective.
  void agree_on_checkpoints(dist::Communicator& communicator);
  data::TokenOptions token_options() const { return {seq_len, model.spec.vocab_size(), tokenizer.tokenizer}; }
  data::SourceOptions source_options(data::TextStore* store = nullptr) const;
  /// The job's data with no run to keep its tokens in. Logs what it holds.
  data::Sources read_in_memory() const;

  ModelSource model;
  std::optional<ModelSource> origin;         ///< Of a branch.
  std::vector<ModelSource> companions;       ///< For DPO in full, the reference.
  TokenizerSource own_tokenizer, tokenizer;  ///< Without and with what a chat format adds.
  int64_t seq_len = 0;
  bool fits_rows = false;  ///< Nothing has asked for that length.
  /// If it trains on chats: the token that ends an answer, which is empty if the template has none.
  std::optional<std::string> end_of_turn;
};

/// A job's models, built, and its objective on them.
struct JobModels {
  /// The companions are in evaluation mode, on the model's device and in its dtype.
  JobModels(const Job& job, std::unique_ptr<nn::LanguageModel> built, const std::vector<ModelSource>& frozen,
            DType dtype, Device device);

  std::unique_ptr<nn::LanguageModel> model;
  std::vector<std::unique_ptr<nn::LanguageModel>> companions;
  Objective objective;
};

/// The run in `out` or, without one, `model`, which has to have weights.
ModelSource open_trained_model(const Job& job);
/// That model's tokenizer. A run in `out` has its own copy of the job's, with any tokens that were added.
TokenizerSource trained_tokenizer(const Job& job, const ModelSource& source);

/// The job's reading options with the chat format that it takes, to which this fits `tokenizer`.
data::ReadOptions reading_of(const Job& job, TokenizerSource& tokenizer);
/// The same, and `model` gets room for the tokens that were added.
data::ReadOptions reading_of(const Job& job, TokenizerSource& tokenizer, ModelSource& model);
/// For a command that only shows the data at `paths`: the same, with both sides of any preferences. It opens
/// the job's tokenizer.
data::ReadOptions reading_to_show(const Job& job, const Paths& paths, TokenizerSource& tokenizer);
/// Has `source` stop at the end of the format's turn, for which a template is run. Returns that token.
std::string stop_at_end_of_turn(TokenizerSource& source, const data::ChatFormat& format);

/// Whether the model is a run that was never given the tokenizer of its token files, and still is not.
bool lacks_tokenizer(const ModelSource& model, const TokenizerSource& source);
/// Refuses such a one, for work on text.
void require_tokenizer(const ModelSource& model, const TokenizerSource& source);

/// Warns when a model with weights is about to read or write text with a tokenizer that cannot be its own.
void warn_of_wrong_tokenizer(const ModelSource& model, const TokenizerSource& source);

nn::ModelOptions model_options(const Job& job, DType dtype, Device device);

}  // namespace wg::train
