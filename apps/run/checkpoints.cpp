#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>

#include <fmt/ranges.h>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/core/file.h>
#include <widegrad/core/log.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

/// Ends the name of a checkpoint that is being written or removed.
constexpr const char* kPartialSuffix = ".partial";

/// The steps whose checkpoint's name, with `suffix`, is in the run, newest first.
std::vector<int64_t> steps_named(const fs::path& run, const std::string& suffix) {
  std::vector<int64_t> steps;
  if (!path_exists(run / "checkpoints")) return steps;
  // Taking this for a run without checkpoints would start it again.
  std::error_code error;
  WG_REQUIRE(fs::is_directory(run / "checkpoints", error),
             "{} does not lead to a folder; if it is a link, mount or restore its target",
             shown_path(run / "checkpoints"));
  for (const auto& entry : fs::directory_iterator(run / "checkpoints")) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    if (name.starts_with("step-")) std::from_chars(name.data() + 5, name.data() + name.size(), step);
    if (step > 0 && name == checkpoint_folder(run, step).filename().string() + suffix) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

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

void prune_checkpoints(const fs::path& run, int64_t keep) {
  const std::vector<int64_t> steps = checkpoint_steps(run);
  for (size_t i = keep; i < steps.size(); ++i) {
    const fs::path folder = checkpoint_folder(run, steps[i]), doomed = folder.string() + kPartialSuffix;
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

Manifest read_manifest(const fs::path& folder) {
  const fs::path file = folder / "manifest.json";
  return parse_manifest(read_file(file, kMaxManifestBytes), file.string());
}

void verify_file(const MappedFile& found, const Manifest::File& expected) {
  const std::string path = found.path();
  WG_REQUIRE(found.size() == expected.bytes, "{} has {} bytes instead of {}", path, found.size(),
             expected.bytes);
  WG_REQUIRE(file_checksum(found) == expected.checksum, "{} does not match its checksum", path);
}

/// What is wrong with the checkpoint of `step`, given a function that checks its files; empty if nothing is.
std::string damage_of(const fs::path& folder, int64_t step, const std::function<const Manifest&()>& verify) {
  try {
    const int64_t found = verify().step;
    return found == step ? "" : fmt::format("{} holds step {}", folder.string(), found);
  } catch (const UnknownVersion&) {
    throw;
  } catch (const InputError& error) {
    return error.what();
  }
}

void warn_of_damage(int64_t step, const std::string& problem) {
  logging::warning("skipping the damaged checkpoint of step {}: {}", step, problem);
}

void require_no_damage(const fs::path& run, const std::string& first_problem) {
  WG_REQUIRE(first_problem.empty(),
             "{} has no intact checkpoint: {}. Restore one from a backup, or start again in another folder",
             run.string(), first_problem);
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

}  // namespace

fs::path checkpoint_folder(const fs::path& run, int64_t step) {
  return run / "checkpoints" / fmt::format("step-{:08}", step);
}

std::vector<int64_t> checkpoint_steps(const fs::path& run) { return steps_named(run, ""); }

bool is_checkpoint_folder(const fs::path& path) {
  const bool named_so = (path / "").parent_path().filename().string().starts_with("step-");
  return path_exists(path / "manifest.json") && (named_so || path_exists(path / optim::state_file_name(0)));
}

fs::path run_folder_of(const fs::path& path) {
  return is_checkpoint_folder(path) ? path / ".." / ".." : path;
}

OpenCheckpoint open_checkpoint(const fs::path& folder) {
  OpenCheckpoint checkpoint{{folder, read_manifest(folder)}, optim::SavedState(folder)};
  const std::vector<Manifest::File>& files = checkpoint.manifest.files;
  WG_REQUIRE(std::ssize(files) == checkpoint.state.header().ranks, "{}: its files do not match its manifest",
             folder.string());
  for (size_t rank = 0; rank < files.size(); ++rank) verify_file(checkpoint.state.file(rank), files[rank]);
  const std::optional<Manifest::File>& listed = checkpoint.manifest.buffers;
  checkpoint.buffers = SavedBuffers(folder, listed.has_value());
  if (const auto& reader = checkpoint.buffers.reader(); reader && listed)
    verify_file(reader->file(), *listed);
  return checkpoint;
}

void load_buffers(nn::Module& model, const OpenCheckpoint& checkpoint) {
  checkpoint.buffers.load_into(model);
}

OpenCheckpoint open_newest_checkpoint(const fs::path& run) {
  std::set<int64_t> damaged;
  std::string first_problem;
  for (;;) {
    std::vector<int64_t> steps = checkpoint_steps(run);
    std::erase_if(steps, [&](int64_t step) { return damaged.contains(step); });
    if (steps.empty()) break;
    const fs::path folder = checkpoint_folder(run, steps[0]);
    std::optional<OpenCheckpoint> checkpoint;
    const std::string problem = damage_of(folder, steps[0], [&]() -> const Manifest& {
      return checkpoint.emplace(open_checkpoint(folder)).manifest;
    });
    if (checkpoint && problem.empty()) return std::move(*checkpoint);
    if (!path_exists(folder)) continue;  // the run has removed it, so it has a newer one
    warn_of_damage(steps[0], problem);
    if (damaged.empty()) first_problem = problem;
    damaged.insert(steps[0]);
  }
  require_no_damage(run, first_problem);
  refuse("{} has no checkpoint yet; let it train until the first is saved", run.string());
}

std::optional<Manifest> find_manifest(const fs::path& path) {
  try {
    if (is_checkpoint_folder(path)) return read_manifest(path);
    for (const int64_t step : checkpoint_steps(path)) {
      if (auto manifest = find_manifest(checkpoint_folder(path, step))) return manifest;
    }
  } catch (const InputError& error) {
    logging::debug("{}", error.what());
  }
  return {};
}

std::optional<Checkpoint> newest_checkpoint(const fs::path& run, dist::Communicator& communicator) {
  std::istringstream steps(together(communicator, "listing checkpoints", [&] {
    return communicator.rank() == 0 ? fmt::to_string(fmt::join(checkpoint_steps(run), " ")) : "";
  })[0]);
  std::string first_problem;
  for (int64_t step = 0; steps >> step;) {
    Checkpoint checkpoint{checkpoint_folder(run, step)};
    const auto verify_own_share = [&]() -> const Manifest& {
      checkpoint.manifest = read_manifest(checkpoint.folder);
      std::vector<Manifest::File> files = checkpoint.manifest.files;
      if (checkpoint.manifest.buffers) files.push_back(*checkpoint.manifest.buffers);
      for (size_t i = communicator.rank(); i < files.size(); i += communicator.size()) {
        verify_file(MappedFile(checkpoint.folder / files[i].name), files[i]);
      }
      return checkpoint.manifest;
    };
    const std::vector<std::string> problems = together(communicator, "checking a checkpoint", [&] {
      return damage_of(checkpoint.folder, step, verify_own_share);
    });
    const std::string problem = std::ranges::max(problems);
    if (problem.empty()) return checkpoint;
    if (first_problem.empty()) first_problem = problem;
    if (communicator.rank() == 0) warn_of_damage(step, problem);
  }
  require_no_damage(run, first_problem);
  return {};
}

void roll_back_checkpoints(const fs::path& run, int64_t step, dist::Communicator& communicator) {
  on_first_rank(communicator, "tidying checkpoints", [&] {
    for (const int64_t partial : steps_named(run, kPartialSuffix)) {
      remove_checkpoint_files(checkpoint_folder(run, partial).string() + kPartialSuffix);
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

void save_checkpoint(const fs::path& run, Manifest manifest, const optim::Optimizer& optimizer, int64_t keep,
                     dist::Communicator& communicator, const std::vector<nn::NamedBuffer>& buffers) {
  const int64_t step = manifest.step;
  const fs::path folder = checkpoint_folder(run, step), partial = folder.string() + kPartialSuffix;
  const auto abandon = [&](const std::exception& error) {
    std::string advice = "There is no earlier checkpoint";
    try {
      if (communicator.rank() == 0) remove_checkpoint_files(partial);
      const std::vector<int64_t> steps = checkpoint_steps(run);
      if (!steps.empty())
        advice = fmt::format("Once that is fixed, the same command resumes from step {}", steps[0]);
    } catch (const fs::filesystem_error&) {
      advice = "Earlier checkpoints are untouched";
    }
    return fmt::format("could not save step {}: {}. {}", step, error.what(), advice);
  };
  try {
    on_first_rank(communicator, "starting a checkpoint", [&] { make_folder(partial); });
    const std::vector<std::string> checksums = together(communicator, "writing a checkpoint", [&] {
      await_path(partial, communicator);
      return optimizer.save(partial).checksum;
    });
    on_first_rank(communicator, "finishing a checkpoint", [&] {
      for (int rank = 0; rank < communicator.size(); ++rank)
        await_path(partial / optim::state_file_name(rank), communicator);
      commit_checkpoint(partial, folder, std::move(manifest), checksums, buffers);
      if (keep > 0) prune_checkpoints(run, keep);
    });
  } catch (const InputError& error) {
    throw InputError(abandon(error));
  } catch (const std::exception& error) {
    throw Error(abandon(error));
  }
}

}  // namespace wg::train
