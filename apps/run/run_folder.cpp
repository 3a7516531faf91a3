#include <cmath>
#include <random>
#include <sstream>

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

std::string new_run_marker(const Facts& job = {}) {
  std::random_device entropy;
  const std::string id = fmt::format("{:08x}{:08x}", entropy(), entropy());
  Json::Members members = {{"format", "widegrad-run"}, {"version", kCheckpointVersion}, {"id", id}};
  if (!job.empty()) members.emplace_back("job", job);
  return Json::object(members).line() + "\n";
}

/// An empty object for a run that has lost it.
Json read_marker(const fs::path& run) {
  try {
    Json marker = Json::read(run / kRunMarker);
    if (marker.is_object()) return marker;
  } catch (const InputError& error) {
    logging::debug("{}", error.what());
  }
  return Json::object({});
}

struct MetricsEnd {
  int64_t bytes = 0, step = 0;
};

std::string metrics_text(const fs::path& run) {
  return fs::exists(run / "metrics.jsonl") ? read_file(run / "metrics.jsonl") : "";
}

/// The end of the last whole line that belongs to `step` or to one before it.
MetricsEnd find_metrics_end(std::string_view text, int64_t step) {
  for (size_t end = text.rfind('\n'); end != std::string_view::npos && end > 0;) {
    const size_t before = text.rfind('\n', end - 1);
    try {
      const auto found =
          Json::parse(text.substr(before + 1, end - before - 1), "metrics.jsonl").get<int64_t>("step");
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
  const fs::path run = run_folder_of(checkpoint.folder);
  record.id = read_marker(run).get<std::string>("id", "");
  if (record.id.empty()) record.id = id_without_marker(run);
  return record;
}

std::optional<Facts> recorded_job(const fs::path& path) {
  std::optional<Manifest> manifest =
      is_checkpoint_folder(path) || is_run_folder(path) ? find_manifest(path) : std::nullopt;
  if (!manifest) return {};
  migrate(*manifest, path.string(), std::ssize(checkpoint_steps(run_folder_of(path))));
  return manifest->job;
}

Facts starting_job(const fs::path& run) {
  return is_run_folder(run) ? facts_in(read_marker(run), "job") : Facts();
}

std::optional<BestCheckpoint> best_checkpoint(const fs::path& run) {
  const std::map<int64_t, double> losses = validation_losses(run);
  const std::optional<int64_t> step = best_step(checkpoint_steps(run), losses);
  if (!step) return {};
  return BestCheckpoint{checkpoint_folder(run, *step), *step, losses.at(*step)};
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
  writer_.emplace(path_, communicator_);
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

void RunFolder::branch_from(OpenCheckpoint origin, bool same_validation) {
  on_first_rank(communicator_, "reading the metrics", [&] {
    origin_metrics_ = metrics_text(run_folder_of(origin.folder));
    origin_metrics_.resize(find_metrics_end(origin_metrics_, origin.manifest.step).bytes);
    if (same_validation) return;
    // They could not be compared with those to come.
    std::istringstream lines(std::exchange(origin_metrics_, ""));
    for (std::string line; std::getline(lines, line);) {
      StepMetrics metrics = parse_metrics(line, shown_path(run_folder_of(origin.folder) / "metrics.jsonl"));
      metrics.val_loss = metrics.initial_val_loss = std::nullopt;
      std::erase_if(metrics.named, [](const auto& each) { return each.first.starts_with("val_"); });
      origin_metrics_ += to_json(metrics) + "\n";
    }
  });
  origin_ = std::move(origin);
}

std::optional<Checkpoint> RunFolder::find_checkpoint(const Manifest& current, const Facts& defaults) const {
  std::optional<Checkpoint> checkpoint =
      origin_ ? Checkpoint{origin_->folder, origin_->manifest} : newest_checkpoint(name(), communicator_);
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
      origin_ ? logging::info("the branch has other settings: {}", settings)
              : logging::warning("settings have changed since the checkpoint: {}", settings);
    const auto require_same = [&](const char* what, Facts Manifest::*section) {
      const std::string change = data::difference(before.*section, now.*section);
      WG_REQUIRE(change.empty() || !origin_,
                 "--from: a branch cannot have {}: {}. To start from its weights alone, give it as --model",
                 what, change);
      WG_REQUIRE(
          change.empty(), "cannot resume {} with {}: {}. Change that back, or start a run in a new folder{}",
          name().string(), what, change,
          section == &Manifest::model ? ". `--model` may also be left out, or name the run itself" : "");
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

void RunFolder::start_afresh() {
  if (const std::string earlier = metrics_text(path_); !earlier.empty()) {
    const fs::path old = path_ / "metrics.old.jsonl";
    write_file(old, (fs::exists(old) ? read_file(old) : "") + earlier);
    logging::warning("{} has no checkpoint, so it starts again; its metrics so far are in metrics.old.jsonl",
                     name().string());
  }
  write_file(path_ / "metrics.jsonl", std::exchange(origin_metrics_, ""));
  write_file(path_ / kRunMarker, new_run_marker(starting_job_));
}

void RunFolder::continue_after(int64_t step, bool tensorboard) {
  writer().roll_back(step);
  on_first_rank(communicator_, "opening the metrics", [&] {
    if (step == 0 || origin_) start_afresh();
    const fs::path file = path_ / "metrics.jsonl";
    const MetricsEnd end = find_metrics_end(metrics_text(path_), step);
    if (end.step < step) logging::warning("{} has lost steps {} to {}", shown_path(file), end.step + 1, step);
    metrics_.emplace(file, end.bytes);
    val_losses_ = validation_losses(path_);
    if (tensorboard) events_.emplace(path_ / "tensorboard", step + 1);
  });
}

void RunFolder::record(const StepMetrics& metrics) {
  require_locked();
  if (metrics_) metrics_->append(to_json(metrics) + "\n");
  if (events_) events_->record(metrics);
  if (metrics.val_loss && std::isfinite(*metrics.val_loss)) val_losses_[metrics.step] = *metrics.val_loss;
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
  metrics_.emplace(path_ / "metrics.jsonl", find_metrics_end(metrics_text(path_), step - 1).bytes);
  record(last);
}

void RunFolder::start_saving(const Manifest& manifest, const optim::Optimizer& optimizer, Retention retention,
                             std::vector<nn::NamedBuffer> buffers, bool background) {
  require_locked();
  retention.val_losses = val_losses_;
  const auto before_commit = [this] {
    require_locked();
    metrics_.value().sync();
  };
  writer().start({manifest, std::move(retention), std::move(buffers), before_commit}, optimizer, background);
  origin_.reset();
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
