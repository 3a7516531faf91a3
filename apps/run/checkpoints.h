// A run's checkpoints on disk: finding an intact one, writing a new one, and removing old ones.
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

/// The steps that have a checkpoint, intact or not, newest first.
std::vector<int64_t> checkpoint_steps(const std::filesystem::path& run);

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

// Every rank calls the functions below, and all get the same result or the same error.

/// The newest checkpoint that is intact, with a warning for each newer one. None if the run has no
/// checkpoints; refuses a run that has only damaged ones. Changes nothing.
std::optional<Checkpoint> newest_checkpoint(const std::filesystem::path& run,
                                            dist::Communicator& communicator);

/// Clears the way for the steps after `step`: removes what an interrupted save left, and renames the
/// checkpoints of later steps, which are the damaged ones, to NAME.damaged.
void roll_back_checkpoints(const std::filesystem::path& run, int64_t step, dist::Communicator& communicator);

/// Writes the checkpoint of manifest.step, which appears whole or not at all, and only then removes all but
/// the newest `keep`; 0 keeps all. A checkpoint that holds anyone else's files is never removed. Of
/// `buffers`, rank 0's are saved.
void save_checkpoint(const std::filesystem::path& run, Manifest manifest, const optim::Optimizer& optimizer,
                     int64_t keep, dist::Communicator& communicator,
                     const std::vector<nn::NamedBuffer>& buffers = {});

}  // namespace wg::train
