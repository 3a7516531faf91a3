#include <algorithm>
#include <cmath>

#include <widegrad/apps/cli/train_data.h>
#include <widegrad/apps/run/data_rules.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/core/log.h>

namespace wg::cli {
namespace {

/// Rank 0's view, so that all ranks take the same rules.
std::optional<train::Manifest> newest_manifest(const train::RunFolder& folder,
                                               dist::Communicator& communicator) {
  const std::string text = train::together(communicator, "reading the run's settings", [&] {
    const auto manifest = communicator.rank() == 0 ? train::find_manifest(folder.path()) : std::nullopt;
    return manifest ? to_json(*manifest) : "";
  })[0];
  return text.empty() ? std::nullopt : std::optional(train::parse_manifest(text));
}

data::ReadOptions under_rules_of(const std::optional<train::Manifest>& saved, data::ReadOptions options) {
  options.rules = train::rules_of(saved);
  return saved ? data::resumed_with(options, saved->settings) : options;
}

/// A shell's `data/*` also names a run that lies in that folder, from its second start on.
std::vector<std::filesystem::path> without_run(std::vector<std::filesystem::path> paths,
                                               const train::RunFolder& folder) {
  std::erase_if(paths, [&](const std::filesystem::path& path) {
    std::error_code ignored;
    return paths.size() > 1 && std::filesystem::equivalent(path, folder.path(), ignored);
  });
  return paths;
}

}  // namespace

void PackingFlag::declare(Flags& flags) {
  flags.add(
      "--packing NAME", name_,
      "Whole records in each row, or one stream cut into windows (default: records for prompts and chats)",
      one_of({"records", "stream"}));
}

data::Packing PackingFlag::packing() const {
  return name_.empty()        ? data::Packing::by_kind
         : name_ == "records" ? data::Packing::records
                              : data::Packing::stream;
}

void TrainDataFlags::declare(Flags& flags) {
  flags.add("--data PATH...", train, "Text, records, token files, or folders of them")->required();
  flags.add("--val PATH...", validation, "Validation data (default: the last tenth of each --data path)");
  flags.add("--mix W...", mix, kMixHelp);
  reading.declare(flags);
  packing.declare(flags);
}

TrainData::TrainData(const TrainDataFlags& flags, const std::filesystem::path& run,
                     const data::TokenOptions& tokens, const train::TokenizerSource& tokenizer,
                     dist::Communicator& communicator, int threads, bool supports_documents)
    : folder_(std::make_shared<train::RunFolder>(run, communicator)),
      saved_(newest_manifest(*folder_, communicator)),
      reading_(under_rules_of(saved_, flags.reading.options())),
      cache_(folder_->path(), tokenizer, communicator, threads),
      sources_(without_run(flags.train, *folder_), flags.validation, tokens,
               {flags.mix, reading_, &cache_, flags.packing.packing(), supports_documents}) {}

train::Facts TrainData::settings() const {
  train::Facts facts = data::settings_of(reading_);
  if (reading_.rules == data::Rules::first) return facts;
  facts[train::kRulesSetting] = std::to_string(static_cast<int>(reading_.rules));
  facts["packing"] = sources_.records() ? "records" : "stream";
  return facts;
}

int64_t TrainData::steps_for(double epochs, int64_t batch) const {
  // Counted from the checkpoint, whose steps may have had another batch. The factor keeps 1.1 epochs of 10
  // examples from being 12.
  const double examples = std::ceil(epochs * double(sources_.train().size()) * (1 - 1e-15));
  const double left = std::max(examples - double(saved_ ? saved_->position : 0), 0.0);
  const double steps = double(saved_ ? saved_->step : 0) + std::ceil(left / double(batch));
  WG_REQUIRE(steps <= double(train::Options::kMaxSteps),
             "--epochs {} takes over {} steps, the limit; lower it", epochs, train::Options::kMaxSteps);
  return static_cast<int64_t>(steps);
}

}  // namespace wg::cli
