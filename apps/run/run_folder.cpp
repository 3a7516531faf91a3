#include <random>

#include <unistd.h>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/run/migration.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

constexpr const char* kRunMarker = "run.json";

std::string new_run_marker() {
  std::random_device entropy;
  const std::string id = fmt::format("{:08x}{:08x}", entropy(), entropy());
  return Json::object({{"format", "widegrad-run"}, {"version", kCheckpointVersion}, {"id", id}}).line() +
         "\n";
}

/// Empty for a run that has lost its marker, or is from before there were ids.
std::string read_run_id(const fs::path& run) {
  try {
    return Json::read(run / kRunMarker).get<std::string>("id", "");
  } catch (const InputError&) {
    return "";
  }
}

struct MetricsEnd {
  int64_t bytes = 0, step = 0;
};

/// The end of the last whole line that belongs to `step` or to one before it.
MetricsEnd find_metrics_end(const fs::path& file, int64_t step) {
  if (!fs::exists(file)) return {};
  const std::string bytes = read_file(file);
  const std::string_view text = bytes;
  for (size_t end = text.rfind('\n'); end != std::string_view::npos && end > 0;) {
    const size_t before = text.rfind('\n', end - 1);
    try {
      const auto found =
          Json::parse(text.substr(before + 1, end - before - 1), file.string()).get<int64_t>("step");
      if (found <= step) return {static_cast<int64_t>(end + 1), found};
    } catch (const InputError& error) {
      logging::debug("dropping a torn line: {}", error.what());
    }
    end = before;
  }
  return {};
}

}  // namespace

bool is_run_folder(const fs::path& folder) {
  try {
    const Json marker = Json::read(folder / kRunMarker);
    if (marker.get<std::string>("format") == "widegrad-run") {
      require_known_version(marker.get<int64_t>("version"), (folder / kRunMarker).string());
      return true;
    }
  } catch (const UnknownVersion&) {
    throw;
  } catch (const InputError& error) {
    logging::debug("{}", error.what());
  }
  // A run that has lost its marker is still known by its checkpoints.
  std::error_code error;
  if (!fs::is_directory(folder / "checkpoints", error)) return false;
  const std::vector<int64_t> steps = checkpoint_steps(folder);
  return !steps.empty() && fs::exists(checkpoint_folder(folder, steps[0]) / "manifest.json");
}

OpenCheckpoint read_run(const fs::path& path) {
  WG_REQUIRE(is_checkpoint_folder(path) || is_run_folder(path),
             "{} is not a run; give the folder that `widegrad train --out` made", path.string());
  OpenCheckpoint checkpoint =
      is_checkpoint_folder(path) ? open_checkpoint(path) : open_newest_checkpoint(path);
  migrate(checkpoint.manifest, checkpoint.folder / "manifest.json");
  return checkpoint;
}

RunRecord record_of(const Checkpoint& checkpoint) {
  RunRecord record = read_record(checkpoint.manifest, checkpoint.folder / "manifest.json");
  record.id = read_run_id(run_folder_of(checkpoint.folder));
  return record;
}

void require_run_or_empty(const fs::path& folder) {
  std::error_code error;
  if (!fs::exists(folder, error) || is_run_folder(folder)) return;
  WG_REQUIRE(fs::is_directory(folder), "{} is a file; a run needs a new or empty folder", folder.string());
  const fs::directory_iterator entries(folder, error);
  WG_REQUIRE(!error, "cannot read the folder {}: {}", folder.string(), error.message());
  for (const auto& entry : entries) {
    const std::string name = entry.path().filename();
    // A run that is starting, or was killed while it did, has only these.
    const bool starting = name == ".lock" || name.starts_with(std::string(".") + kRunMarker);
    WG_REQUIRE(starting || name == "lost+found" || is_run_folder(folder),
               "{} is not a Widegrad run, and is not empty: it holds {}. Choose a new or empty folder",
               folder.string(), name);
  }
}

RunFolder::RunFolder(const fs::path& folder, dist::Communicator& communicator) : communicator_(communicator) {
  on_first_rank(communicator_, "opening the run folder", [&] {
    require_run_or_empty(folder);
    for (fs::path made = folder; !made.empty() && !path_exists(made); made = made.parent_path())
      made_folders_.push_back(made);
    make_folder(folder);
    path_ = (folder_ = open_folder(folder)).path();
    lock_.emplace(path_);
    is_new_ = !is_run_folder(path_) && !path_exists(path_ / kRunMarker);
    if (!fs::exists(path_ / kRunMarker)) write_file(path_ / kRunMarker, new_run_marker());
    // These two files tell a run from the data around it, which may be listed before the first step.
    if (!path_exists(path_ / "metrics.jsonl")) write_file(path_ / "metrics.jsonl", "");
  });
  together(communicator_, "finding the run folder", [&] {
    await_path(folder / kRunMarker, communicator_);
    if (!lock_) path_ = (folder_ = open_folder(folder)).path();
    return std::string();
  });
  on_first_rank(communicator_, "checking the run folder", [&] {
    std::error_code ignored;
    WG_ENSURE(fs::equivalent(folder, path_, ignored),
              "{} was moved while the run was starting; start it again", folder.string());
  });
}

RunFolder::~RunFolder() {
  if (!is_new_ || metrics_) return;
  std::error_code ignored;
  for (const char* own : {"metrics.jsonl", kRunMarker, ".lock"}) fs::remove(path_ / own, ignored);
  lock_.reset();
  for (const fs::path& made : made_folders_) rmdir(made.c_str());
}

void RunFolder::require_locked() const {
  WG_ENSURE(!lock_ || lock_->held(),
            "{}: the run's folder or its .lock was removed, so the run stops without saving",
            name().string());
}

std::optional<Checkpoint> RunFolder::find_checkpoint(const Manifest& current, const Facts& defaults) const {
  std::optional<Checkpoint> checkpoint = newest_checkpoint(name(), communicator_);
  if (!checkpoint) return {};
  Manifest before = checkpoint->manifest, now = current;
  std::string new_rules;
  together(communicator_, "comparing settings", [&] {
    migrate(before, checkpoint->folder / "manifest.json");
    migrate(now, "Trainer: model_facts");
    new_rules = carry_over(before, now);
    for (const auto& [label, section] : kManifestSections) {
      for (const auto& fact : defaults) {
        if ((before.*section).contains(fact.first)) (now.*section).insert(fact);
        if ((now.*section).contains(fact.first)) (before.*section).insert(fact);
      }
    }
    // Before any refusal, because a changed reading flag may be why the data differs.
    const std::string settings = data::difference(before.settings, now.settings);
    if (!settings.empty() && communicator_.rank() == 0)
      logging::warning("settings have changed since the checkpoint: {}", settings);
    const auto require_same = [&](const char* what, Facts Manifest::*section) {
      const std::string change = data::difference(before.*section, now.*section);
      WG_REQUIRE(change.empty(),
                 "cannot resume {} with {}: {}. Change that back, or start a run in a new folder{}",
                 name().string(), what, change,
                 section == &Manifest::model ? ". `--model` may also name the run itself" : "");
    };
    require_same("another model", &Manifest::model);
    require_same("other data", &Manifest::data);
    require_same("other validation data", &Manifest::validation);
    require_same("other settings", &Manifest::fixed);
    return std::string();
  });
  if (!new_rules.empty() && communicator_.rank() == 0) logging::warning("{}", new_rules);
  const std::string layout = data::difference(before.layout, now.layout);
  if (!layout.empty() && communicator_.rank() == 0)
    logging::info("the layout has changed since the checkpoint: {}", layout);
  return checkpoint;
}

void RunFolder::continue_after(int64_t step, bool tensorboard) {
  roll_back_checkpoints(path_, step, communicator_);
  on_first_rank(communicator_, "opening the metrics", [&] {
    const fs::path file = path_ / "metrics.jsonl";
    if (step == 0 && fs::exists(file) && !fs::is_empty(file)) {
      fs::rename(file, path_ / "metrics.old.jsonl");
      logging::warning(
          "{} has no checkpoint, so it starts again; its metrics so far are in metrics.old.jsonl",
          name().string());
    }
    const MetricsEnd end = find_metrics_end(file, step);
    if (end.step < step) logging::warning("{} has lost steps {} to {}", shown_path(file), end.step + 1, step);
    metrics_.emplace(file, end.bytes);
    if (tensorboard) events_.emplace(path_ / "tensorboard", step + 1);
  });
}

void RunFolder::record(const StepMetrics& metrics) {
  require_locked();
  if (metrics_) metrics_->append(to_json(metrics) + "\n");
  if (events_) events_->record(metrics);
}

void RunFolder::complete_record(int64_t step, const std::function<void(StepMetrics&)>& validate) {
  StepMetrics last{.step = step};
  const std::vector<std::string> incomplete = together(communicator_, "reading the metrics", [&] {
    if (!metrics_) return "";
    const std::vector<StepMetrics> all = read_metrics(path_);
    if (all.empty() || all.back().step != step || all.back().val_loss) return "";
    last = all.back();
    return "yes";
  });
  if (incomplete[0].empty()) return;
  validate(last);
  if (!metrics_) return;
  const fs::path file = path_ / "metrics.jsonl";
  metrics_.emplace(file, find_metrics_end(file, step - 1).bytes);
  record(last);
}

void RunFolder::save(const Manifest& manifest, const optim::Optimizer& optimizer, int64_t keep,
                     const std::vector<nn::NamedBuffer>& buffers) {
  require_locked();
  if (metrics_) metrics_->sync();
  save_checkpoint(path_, manifest, optimizer, keep, communicator_, buffers);
}

}  // namespace wg::train

std::map<std::string, wg::Tensor> wg::optim::load_weights(const std::filesystem::path& folder) {
  std::optional<train::OpenCheckpoint> checkpoint;
  if (train::is_run_folder(folder)) {
    checkpoint = train::read_run(folder);
  } else if (const auto manifest = train::find_manifest(folder);
             (manifest && manifest->buffers) || path_exists(folder / train::kBuffersFile)) {
    checkpoint = train::open_checkpoint(folder);
  }
  const SavedState state = checkpoint ? checkpoint->state : SavedState(folder);
  std::map<std::string, Tensor> weights;
  if (checkpoint) weights = checkpoint->buffers.read();
  for (const dist::ParameterSpec& spec : state.header().parameters)
    weights[spec.name] = state.weight(spec.name);
  return weights;
}
