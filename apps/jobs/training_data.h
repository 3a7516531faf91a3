// The data of a training job, with its tokens in the run's folder. Internal.
#pragma once

#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/run/text_cache.h>

namespace wg::train {

/// What a new run holds out, once its `val_tokens` is settled.
data::HeldOut held_out_for(const OpenJob& open);

/// Every rank makes the same calls. Until keep(), destroying it leaves the run's folder as it was.
class TrainingData {
 public:
  /// Opens and locks the run's folder, and tokenizes what is not there yet. `open` outlives this, and gets
  /// another division if it is a branch with other data.
  TrainingData(OpenJob& open, dist::Communicator& communicator);

  const data::Dataset& train() const { return sources_ ? sources_->train() : *job_.dataset; }
  const data::Dataset* validation() const {
    return sources_ ? sources_->validation() : job_.val_dataset.get();
  }
  const std::shared_ptr<RunFolder>& folder() const { return folder_; }
  /// None for a program's own data set.
  std::optional<int64_t> validation_tokens() const {
    return sources_ ? std::optional(sources_->validation_tokens()) : std::nullopt;
  }
  bool lacks_tokenizer() const { return sources_ && sources_->lacks_tokenizer(); }
  /// As Sources::seq_len().
  int64_t seq_len() const { return sources_ ? sources_->seq_len() : train().layout().input_shape[0]; }
  /// That of the checkpoint which the run goes on from, or 0.
  int64_t step() const { return saved_ ? saved_->step : 0; }
  /// The same checkpoint's, if there is one.
  const std::optional<Manifest>& saved() const { return saved_; }
  /// How the files were read, for the run to record. Both are empty for a program's own data set.
  Facts settings() const;
  std::optional<data::Packing> packing() const;
  /// The step at which the run has taken that many epochs' worth of examples.
  int64_t steps_for(double epochs) const;
  /// Says what the files hold, for a run that takes that many examples.
  void log(int64_t examples) const;
  /// Call it once the trainer has accepted the data.
  void keep() { cache_.keep(); }

 private:
  void read(const OpenJob& open);
  void branch(OpenJob& open, bool verbose);

  const Job& job_;
  std::shared_ptr<RunFolder> folder_;
  std::optional<Manifest> saved_;
  data::ReadOptions reading_;
  bool had_tokens_;
  TextCache cache_;
  std::optional<data::Sources> sources_;
};

}  // namespace wg::train
