// A run's folder: telling it from any other, holding its lock, and keeping its metrics in step with its
// checkpoints.
#pragma once

#include <filesystem>
#include <optional>

#include <widegrad/apps/run/append_file.h>
#include <widegrad/apps/run/checkpoints.h>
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

  /// The newest intact checkpoint, if the run has any. Refuses one whose model, data or fixed settings are
  /// not those of `now`, and logs any other difference. A fact that either lacks is taken from
  /// `defaults`. Changes nothing.
  std::optional<Checkpoint> find_checkpoint(const Manifest& now, const Facts& defaults = {}) const;

  /// Drops what is left of the steps after `step`, and opens the metrics for those to come.
  void continue_after(int64_t step, bool tensorboard);
  void record(const StepMetrics& metrics);
  /// If the record of `step`, which is the newest, has no val_loss, has `validate` add one on every rank.
  void complete_record(int64_t step, const std::function<void(StepMetrics&)>& validate);
  /// Call it after record() for that step: a checkpoint is never ahead of the metrics.
  void save(const Manifest& manifest, const optim::Optimizer& optimizer, int64_t keep,
            const std::vector<nn::NamedBuffer>& buffers);

 private:
  void require_locked() const;

  Descriptor folder_;
  std::filesystem::path path_;
  dist::Communicator& communicator_;
  std::optional<FolderLock> lock_;
  bool is_new_ = false;
  std::vector<std::filesystem::path> made_folders_;  // the innermost first
  std::optional<AppendFile> metrics_;
  std::optional<EventFile> events_;
};

}  // namespace wg::train

namespace wg::optim {

/// The weights that Optimizer::save() left in `folder`, or those of a run's newest intact checkpoint: by
/// name, at their best precision, in fp32 on the CPU. A checkpoint's buffers are among them, in their own
/// dtypes.
std::map<std::string, Tensor> load_weights(const std::filesystem::path& folder);

}  // namespace wg::optim
