// A run's checkpoints on disk: finding an intact one, and opening it.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include <widegrad/apps/run/buffers.h>
#include <widegrad/apps/run/manifest.h>
#include <widegrad/optim/optimizer.h>
#include <widegrad/optim/saved_state.h>

namespace wg::train {

/// A folder that optim::SavedState and Optimizer::load() read.
struct Checkpoint {
  std::filesystem::path folder;
  Manifest manifest;
};

/// One whose files are mapped, so that it stays readable when a live run removes it.
struct OpenCheckpoint : Checkpoint {
  optim::SavedState state;
  SavedBuffers buffers;
};

/// Writes the checkpoint's buffers into the model's, in place. Other names, shapes or dtypes are refused
/// before anything changes.
void load_buffers(nn::Module& model, const OpenCheckpoint& checkpoint);

/// Such as RUN/checkpoints/step-00000250.
std::filesystem::path checkpoint_folder(const std::filesystem::path& run, int64_t step);

/// The steps that have a checkpoint, intact or not, newest first. `suffix` ends their folders' names.
std::vector<int64_t> checkpoint_steps(const std::filesystem::path& run, const std::string& suffix = "");
/// The first of `steps` that has the lowest validation loss. None if none has any.
std::optional<int64_t> best_step(const std::vector<int64_t>& steps,
                                 const std::map<int64_t, double>& val_losses);

/// Refuses a checkpoint unless every byte of it is as it was written.
OpenCheckpoint open_checkpoint(const std::filesystem::path& folder);

/// The newest intact checkpoint, for a reader beside a run that may be going on. Refuses a run with none.
OpenCheckpoint open_newest_checkpoint(const std::filesystem::path& run);

/// The manifest of a checkpoint's folder, or the newest of a run that is intact itself, without reading the
/// files that it lists. None if there is no such manifest.
std::optional<Manifest> find_manifest(const std::filesystem::path& path);

/// True for the folder of a single checkpoint, such as RUN/checkpoints/step-00000250.
bool is_checkpoint_folder(const std::filesystem::path& path);
/// The run that holds `path` if that is a checkpoint's folder, and otherwise `path`.
std::filesystem::path run_folder_of(const std::filesystem::path& path);

/// The newest checkpoint that is intact, with a warning for each newer one. None if the run has no
/// checkpoints; refuses a run that has only damaged ones. Changes nothing. Collective.
std::optional<Checkpoint> newest_checkpoint(const std::filesystem::path& run,
                                            dist::Communicator& communicator);

}  // namespace wg::train
