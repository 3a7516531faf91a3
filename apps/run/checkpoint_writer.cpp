#include <algorithm>
#include <charconv>
#include <cstring>

#include <widegrad/apps/run/checkpoint_writer.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/launch.h>
#include <widegrad/kernels/copy.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

/// Ends the name of a checkpoint that is being written or removed.
constexpr const char* kPartialSuffix = ".partial";

/// True for the files of a checkpoint, and for the hidden ones in which they are written.
bool is_checkpoint_file(const fs::directory_entry& entry) {
  const std::string full = entry.path().filename();
  const bool hidden = full.starts_with('.');
  const std::string_view name = std::string_view(full).substr(hidden ? 1 : 0);
  int rank = 0;
  if (name.starts_with("rank-")) std::from_chars(name.data() + 5, name.data() + name.size(), rank);
  const auto is = [&](const std::string& own) { return hidden ? name.starts_with(own + ".") : name == own; };
  return entry.is_regular_file() &&
         (is("manifest.json") || is(kBuffersFile) || is(optim::state_file_name(rank)));
}

void remove_checkpoint_files(const fs::path& folder) {
  if (!fs::is_directory(fs::symlink_status(folder))) return;
  const std::vector<fs::directory_entry> entries(fs::directory_iterator(folder), {});
  for (const auto& entry : entries) {
    if (is_checkpoint_file(entry)) fs::remove(entry.path());
  }
  if (fs::is_empty(folder)) fs::remove(folder);
}

void prune_checkpoints(const fs::path& run, const Retention& retention) {
  const std::vector<int64_t> steps = checkpoint_steps(run);
  const std::optional<int64_t> best = best_step(steps, retention.val_losses);
  int64_t newer = 0, sound = 0;
  for (const int64_t step : steps) {
    const bool is_new = ++newer <= retention.keep,
               is_sound = step <= retention.sound_step && ++sound <= retention.keep;
    if (retention.keep == 0 || is_new || is_sound || step == best) continue;
    const fs::path folder = checkpoint_folder(run, step), doomed = folder.string() + kPartialSuffix;
    try {
      if (!fs::is_directory(fs::symlink_status(folder))) continue;
      if (!std::all_of(fs::directory_iterator(folder), {}, is_checkpoint_file)) continue;
      // Renamed first, so that a kill leaves nothing that looks like a damaged checkpoint.
      fs::rename(folder, doomed);
      remove_checkpoint_files(doomed);
    } catch (const fs::filesystem_error& error) {
      logging::warning("could not remove the old checkpoint {}: {}", shown_path(folder),
                       error.code().message());
    }
  }
}

void commit_checkpoint(const fs::path& partial, const fs::path& folder, Manifest manifest,
                       const std::vector<std::string>& checksums,
                       const std::vector<nn::NamedBuffer>& buffers) {
  manifest.files.clear();
  for (const std::string& checksum : checksums) {
    const std::string name = optim::state_file_name(static_cast<int>(manifest.files.size()));
    manifest.files.push_back({name, InputFile(partial / name).size(), checksum});
  }
  manifest.buffers.reset();
  if (!buffers.empty()) {
    const std::string checksum = save_buffers(partial, buffers);
    manifest.buffers = {kBuffersFile, InputFile(partial / kBuffersFile).size(), checksum};
  }
  write_file(partial / "manifest.json", to_json(manifest));
  std::error_code error;
  fs::rename(partial, folder, error);
  if (error) throw_write_error(folder, error.value());
  sync_folder(folder.parent_path());
}

/// Whether the host has that much to spare, beside the most that tensors have taken there.
bool host_has_room(int64_t bytes) {
  const int64_t spare =
      free_memory(Device::cpu(), dist::ranks_on_this_machine()) - memory_stats(Device::cpu()).peak_bytes;
  return bytes <= spare / 4 * 3;
}

}  // namespace

void CheckpointWriter::roll_back(int64_t step) {
  const fs::path& run = run_;
  on_first_rank(communicator_, "tidying checkpoints", [&] {
    for (const int64_t unfinished : checkpoint_steps(run, kPartialSuffix)) {
      remove_checkpoint_files(checkpoint_folder(run, unfinished).string() + kPartialSuffix);
    }
    for (const int64_t later : checkpoint_steps(run)) {
      if (later <= step) break;
      const std::string folder = checkpoint_folder(run, later);
      std::string aside = folder + ".damaged";
      for (int n = 2; path_exists(aside); ++n) aside = fmt::format("{}.damaged-{}", folder, n);
      fs::rename(folder, aside);
      sync_folder(run / "checkpoints");
      logging::warning("the damaged checkpoint is now {}; delete it when you like", shown_path(aside));
    }
  });
}

fs::path CheckpointWriter::partial() const {
  return checkpoint_folder(run_, save_.manifest.step).string() + kPartialSuffix;
}

void CheckpointWriter::release() {
  preparing_ = {};
  copy_ = {};
}

/// False if there is no room.
bool CheckpointWriter::reserve(const optim::Optimizer& optimizer) {
  preparing_ = {};  // which waits for it
  try {
    if (copy_.pieces.empty() && host_has_room(optimizer.saved_bytes())) optimizer.reserve_copy(copy_);
  } catch (const OutOfMemory&) {
    release();
  }
  return !copy_.pieces.empty() || optimizer.saved_bytes() == 0;
}

void CheckpointWriter::prepare(const optim::Optimizer& optimizer) {
  if (!copy_.pieces.empty() || !reserve(optimizer)) return;
  preparing_ = std::async([this] {
    for (const optim::StatePiece& piece : copy_.pieces)
      std::memset(piece.values.mutable_bytes(), 0, piece.values.nbytes());
  });
}

/// False if there is no room.
bool CheckpointWriter::copy_state(const optim::Optimizer& optimizer) {
  if (!reserve(optimizer)) return false;
  try {
    optimizer.copy_state(copy_);
    for (nn::NamedBuffer& buffer : save_.buffers)
      buffer.value = kernels::clone(buffer.value).to(Device::cpu());
    return true;
  } catch (const OutOfMemory&) {
    return false;
  }
}

void CheckpointWriter::commit(const std::vector<std::string>& checksums) const {
  for (int rank = 0; rank < communicator_.size(); ++rank)
    await_path(partial() / optim::state_file_name(rank), communicator_);
  save_.before_commit();
  commit_checkpoint(partial(), checkpoint_folder(run_, save_.manifest.step), save_.manifest, checksums,
                    save_.buffers);
  prune_checkpoints(run_, save_.retention);
}

void CheckpointWriter::start(Save save, const optim::Optimizer& optimizer, bool background) {
  WG_ENSURE(stage_ == Stage::idle, "a checkpoint is still being written");
  save_ = std::move(save);
  or_abandon([&] {
    on_first_rank(communicator_, "starting a checkpoint", [&] { make_folder(partial()); });
    const std::vector<std::string> copied = together(communicator_, "copying the state", [&] {
      await_path(partial(), communicator_);
      return background && copy_state(optimizer) ? "yes" : "";
    });
    if (std::ranges::count(copied, "") > 0) {
      release();
      const std::vector<std::string> checksums =
          together(communicator_, "writing a checkpoint", [&] { return optimizer.save(partial()).checksum; });
      on_first_rank(communicator_, "finishing a checkpoint", [&] { commit(checksums); });
      stage_ = Stage::whole;
      return;
    }
    // The thread issues no collective. With nobody to agree with, it also commits.
    const bool alone = communicator_.size() == 1;
    work_ = std::async([this, alone] {
      std::string checksum =
          optim::write_state_file(partial(), copy_.header, communicator_.rank(), copy_.pieces);
      if (alone) commit({checksum});
      return checksum;
    });
    stage_ = alone ? Stage::committing : Stage::writing;
  });
}

/// On any rank.
bool CheckpointWriter::is_busy(const char* label) const {
  const bool busy = work_.valid() && work_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
  if (communicator_.size() == 1) return busy;
  return std::ranges::count(communicator_.all_gather_text(busy ? "busy" : "", label), "busy") > 0;
}

std::optional<int64_t> CheckpointWriter::advance(bool wait) {
  while (stage_ == Stage::writing || stage_ == Stage::committing) {
    const char* const label = stage_ == Stage::writing ? "writing a checkpoint" : "finishing a checkpoint";
    if (!wait && is_busy(label)) return {};
    or_abandon([&] {
      const std::vector<std::string> checksums =
          together(communicator_, label, [&] { return work_.valid() ? work_.get() : ""; });
      stage_ = stage_ == Stage::writing ? Stage::committing : Stage::whole;
      if (stage_ == Stage::whole || communicator_.rank() != 0) return;
      work_ = std::async([this, checksums] {
        commit(checksums);
        return std::string();
      });
    });
  }
  return std::exchange(stage_, Stage::idle) == Stage::whole ? std::optional(save_.manifest.step)
                                                            : std::nullopt;
}

void CheckpointWriter::or_abandon(const std::function<void()>& work) {
  const auto abandon = [&](const std::exception& error) {
    stage_ = Stage::idle;
    std::string advice = "There is no earlier checkpoint";
    try {
      if (communicator_.rank() == 0) remove_checkpoint_files(partial());
      const std::vector<int64_t> steps = checkpoint_steps(run_);
      if (!steps.empty())
        advice = fmt::format("Once that is fixed, the same command resumes from step {}", steps[0]);
    } catch (const fs::filesystem_error&) {
      advice = "Earlier checkpoints are untouched";
    }
    return fmt::format("could not save step {}: {}. {}", save_.manifest.step, error.what(), advice);
  };
  try {
    work();
  } catch (const InputError& error) {
    throw InputError(abandon(error));
  } catch (const std::exception& error) {
    throw Error(abandon(error));
  }
}

}  // namespace wg::train
