#include <algorithm>
#include <cmath>

#include <widegrad/apps/jobs/training_data.h>
#include <widegrad/apps/run/migration.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::train {
namespace {

/// Rank 0's view, so that all ranks go by the same one.
std::optional<Manifest> newest_manifest(const RunFolder& folder, dist::Communicator& communicator) {
  const std::string text = together(communicator, "reading the run's settings", [&] {
    const auto manifest = communicator.rank() == 0 ? find_manifest(folder.path()) : std::nullopt;
    return manifest ? to_json(*manifest) : "";
  })[0];
  return text.empty() ? std::nullopt : std::optional(parse_manifest(text));
}

/// A shell's `data/*` also names a run that lies in that folder, from its second start on.
Paths without_run(Paths paths, const RunFolder& folder) {
  std::erase_if(paths, [&](const std::filesystem::path& path) {
    std::error_code ignored;
    return paths.size() > 1 && std::filesystem::equivalent(path, folder.path(), ignored);
  });
  return paths;
}

}  // namespace

TrainingData::TrainingData(OpenJob& open, dist::Communicator& communicator)
    : job_(open.job),
      folder_(std::make_shared<RunFolder>(job_.out, communicator)),
      saved_(open.origin ? open.origin->checkpoint.value().manifest
                         : newest_manifest(*folder_, communicator)),
      reading_(saved_ ? data::resumed_with(job_.reading, saved_->settings) : job_.reading),
      had_tokens_(together(communicator, "looking for tokens",
                           [&] { return TextCache::has_tokens(folder_->path()) ? "yes" : ""; })[0] == "yes"),
      cache_(folder_->path(), open.tokenizer, communicator, job_.machine.threads_for_one_rank()) {
  WG_REQUIRE(!open.origin || !newest_manifest(*folder_, communicator),
             "{} has become a run meanwhile; give the command again", job_.out.string());
  read(open);
  if (open.origin) branch(open, communicator.rank() == 0);
}

void TrainingData::read(const OpenJob& open) {
  if (job_.dataset) return;
  data::SourceOptions options = open.source_options(&cache_);
  options.reading = reading_;
  sources_.emplace(without_run(job_.data, *folder_), job_.val, open.token_options(), options);
}

/// A branch may have another seed, and other data if it asks for that, as a cooldown often does.
void TrainingData::branch(OpenJob& open, bool verbose) {
  OpenCheckpoint origin = open.origin.value().checkpoint.value();
  Manifest& manifest = origin.manifest;
  manifest.fixed["seed"] = fmt::to_string(*job_.seed);
  const auto now = [&] {
    return Manifest{.data = train().fingerprint(),
                    .validation = validation() != nullptr ? validation()->fingerprint() : Facts()};
  };
  gain_checksums(manifest, now(), "_checksum");
  if (open.names_data && manifest.data != now().data) {
    if (verbose) logging::info("the branch has other data, and starts at its beginning");
    const Division usual = {held_out_for(open)},
                   inherited = std::exchange(open.division, usual).value_or(usual);
    reading_.strict_splits = open.job.reading.strict_splits = true;
    if (inherited != usual) read(open);
    manifest.data = now().data;
    manifest.position = 0;
    manifest.loss_watch.clear();
  }
  const bool same_validation = manifest.validation == now().validation;
  if (open.names_data) manifest.validation = now().validation;
  saved_ = manifest;
  folder_->branch_from(std::move(origin), same_validation);
}

data::HeldOut held_out_for(const OpenJob& open) {
  const int64_t cap = open.job.val_tokens.value();
  return {.most_tokens = cap == 0 ? 0 : std::max<int64_t>(cap / open.seq_len, 1) * open.seq_len};
}

Facts TrainingData::settings() const {
  if (!sources_) return {};
  Facts settings = data::settings_of(reading_);
  const bool keeps_tokens =
      had_tokens_ && saved_ && saved_->settings.at(kDataRulesSetting) == kSecondDataRules;
  if (keeps_tokens) settings[kDataRulesSetting] = kSecondDataRules;
  return settings;
}

std::optional<data::Packing> TrainingData::packing() const {
  if (!sources_) return {};
  return sources_->records() ? data::Packing::records : data::Packing::stream;
}

int64_t TrainingData::steps_for(double epochs) const {
  // Counted from the checkpoint, whose steps may have had another batch. The factor keeps 1.1 epochs of 10
  // examples from being 12.
  const double examples = std::ceil(epochs * double(train().size()) * (1 - 1e-15));
  const double left = std::max(examples - double(saved_ ? saved_->position : 0), 0.0);
  const double steps = double(saved_ ? saved_->step : 0) + std::ceil(left / double(job_.batch));
  WG_REQUIRE(steps <= double(Options::kMaxSteps), "--epochs {} takes over {} steps, the limit; lower it",
             epochs, Options::kMaxSteps);
  return static_cast<int64_t>(steps);
}

void TrainingData::log(int64_t examples) const {
  if (!sources_) return;
  sources_->log(examples);
  if (!reading_.chat) return;
  const std::string name = reading_.chat->name();
  logging::info("any conversations take {}", name == data::kModelsFormat
                                                 ? "the model's chat template"
                                                 : "the chat format " + excerpt(name));
}

}  // namespace wg::train
