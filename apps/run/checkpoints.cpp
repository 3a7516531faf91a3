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

}  // namespace

fs::path checkpoint_folder(const fs::path& run, int64_t step) {
  return run / "checkpoints" / fmt::format("step-{:08}", step);
}

std::vector<int64_t> checkpoint_steps(const fs::path& run, const std::string& suffix) {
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

std::optional<int64_t> best_step(const std::vector<int64_t>& steps,
                                 const std::map<int64_t, double>& val_losses) {
  std::optional<int64_t> best;
  for (const int64_t step : steps) {
    if (val_losses.contains(step) && (!best || val_losses.at(step) < val_losses.at(*best))) best = step;
  }
  return best;
}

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

}  // namespace wg::train
