// A run's folder: telling it from any other, holding its lock, and keeping its metrics in step with its
// checkpoints.
#pragma once

#include <filesystem>
#include <optional>

#include <widegrad/apps/run/append_file.h>
#include <widegrad/apps/run/checkpoint_writer.h>
#include <widegrad/apps/run/metrics.h>
#include <widegrad/apps/run/record.h>
#include <widegrad/apps/run/tensorboard.h>
#include <widegrad/core/file.h>

namespace wg::train {

/// Throws UnknownVersion for the run of a later release.
bool is_run_folder(const std::filesystem::path& folder);

/// The newest intact checkpoint of a run, or the one that `path` is the folder of, migrated.
OpenCheckpoint read_run(const std::filesystem::path& path);
/// What the run of such a checkpoint records.
RunRecord record_of(const Checkpoint& checkpoint);

/// Manifest::job of a checkpoint, or of a run's newest, migrated. None if there is no such checkpoint.
std::optional<Facts> recorded_job(const std::filesystem::path& path);
/// What a run was given when it began, for as long as it has no checkpoint. Empty if it does not say.
Facts starting_job(const std::filesystem::path& run);

/// The checkpoint of a run that has the lowest validation loss.
struct BestCheckpoint {
  std::filesystem::path folder;
  int64_t step = 0;
  double val_loss = 0;
};
/// None if no checkpoint was validated.
std::optional<BestCheckpoint> best_checkpoint(const std::filesystem::path& run);

/// Refuses a path that exists and is neither a run nor an empty folder.
void require_run_or_empty(const std::filesystem::path& folder);

/// The writer's view. Every rank makes the same calls; rank 0 holds the lock and writes the metrics. It
/// stays with the folder that it locked, wherever that is moved.
class RunFolder : wg::detail::Scoped {
 public:
  /// Creates the folder if need be, and locks it.
  RunFolder(const std::filesystem::path& folder, dist::Communicator& communicator);
  /// Takes away a run that it began, unless that got as far as continue_after().
  ~RunFolder();

  /// For writing: see Descriptor::path().
  const std::filesystem::path& path() const { return path_; }
  /// What the folder is called now.
  std::filesystem::path name() const { return shown_path(path_); }

  /// Makes it a branch: until it has a checkpoint of its own, it goes on from that one, with its metrics.
  void branch_from(OpenCheckpoint origin, bool same_validation);
  /// Null unless it is a branch that has yet to save.
  const OpenCheckpoint* origin() const { return origin_ ? &*origin_ : nullptr; }

  /// The newest intact checkpoint, if the run has any. Refuses one whose model, data or fixed settings are
  /// not those of `now`, and logs any other difference. A fact that either lacks is taken from
  /// `defaults`. Changes nothing.
  std::optional<Checkpoint> find_checkpoint(const Manifest& now, const Facts& defaults = {}) const;

  /// What a run that starts keeps as its starting_job().
  void set_starting_job(Facts job) { starting_job_ = std::move(job); }
  /// Drops what is left of the steps after `step`, and opens the metrics for those to come. A run that starts
  /// gets an id.
  void continue_after(int64_t step, bool tensorboard);
  void record(const StepMetrics& metrics);
  /// If the record of `step`, which is the newest, has no val_loss, has `validate` add one on every rank.
  void complete_record(int64_t step, const std::function<void(StepMetrics&)>& validate);
  /// As CheckpointWriter::start(), and it keeps the best checkpoint. Call it after record() for that step: a
  /// checkpoint is never ahead of the metrics.
  void start_saving(const Manifest& manifest, const optim::Optimizer& optimizer, Retention retention,
                    std::vector<nn::NamedBuffer> buffers, bool background);
  CheckpointWriter& writer() { return writer_.value(); }

 private:
  void require_locked() const;
  void start_afresh();

  Descriptor folder_;
  std::filesystem::path path_;
  dist::Communicator& communicator_;
  std::optional<FolderLock> lock_;
  bool is_new_ = false;
  std::vector<std::filesystem::path> made_folders_;  // the innermost first
  std::optional<AppendFile> metrics_;
  std::optional<EventFile> events_;
  std::map<int64_t, double> val_losses_;
  std::optional<OpenCheckpoint> origin_;
  std::string origin_metrics_;
  Facts starting_job_;
  std::optional<CheckpointWriter> writer_;  // last, since its thread uses the rest
};

}  // namespace wg::train

namespace wg::optim {

/// The weights that Optimizer::save() left in `folder`, or those of a run's newest intact checkpoint: by
/// name, at their best precision, in fp32 on the CPU. A checkpoint's buffers are among them, in their own
/// dtypes.
std::map<std::string, Tensor> load_weights(const std::filesystem::path& folder);

}  // namespace wg::optim
