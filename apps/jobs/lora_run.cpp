#include <set>

#include <widegrad/apps/jobs/lora_run.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

// Facts of the model, as JSON but for the last.
constexpr const char *kLoraRank = "lora_rank", *kLoraAlpha = "lora_alpha", *kLoraTargets = "lora_targets",
                     *kLoraStabilized = "lora_rank_stabilized", *kLoraTrained = "lora_trained",
                     *kLoraBase = "lora_base";
// A setting, and two facts of the layout.
constexpr const char *kLoraDropout = "lora-dropout", *kBasePath = "base", *kBaseFromRun = "base-from-run";

constexpr std::string_view kDrawnBase = "random, from seed ";

/// Covers each tensor's name, dtype, shape and bytes, and not how they are split into files.
std::string stored_fingerprint(const ModelSource& base) {
  Facts sums;
  if (base.checkpoint) {
    const Manifest& manifest = base.checkpoint->manifest;
    for (const Manifest::File& file : manifest.files) sums[file.name] = file.checksum;
    if (manifest.buffers) sums[manifest.buffers->name] = manifest.buffers->checksum;
    return checksum(as_bytes(Json(sums).dump()));
  }
  std::set<std::string> files = {nn::detail::kHfWeights};
  if (!path_exists(base.folder / nn::detail::kHfWeights)) {
    files.clear();
    for (const auto& entry : Json::read(base.folder / nn::detail::kHfIndex)["weight_map"].members())
      files.insert(entry.second.as<std::string>());
  }
  for (const std::string& file : files) {
    const SafetensorsReader reader(base.folder / file);
    for (const auto& [name, tensor] : reader.tensors()) {
      constexpr size_t kPiece = 16 << 20;
      Checksum sum;
      for (size_t at = 0; at < tensor.bytes.size(); at += kPiece) {
        const auto piece = tensor.bytes.subspan(at, std::min(kPiece, tensor.bytes.size() - at));
        sum.add(piece);
        reader.file().release(piece);
      }
      sums[name] = fmt::format("{}{} {}", tensor.stored_dtype, tensor.shape, sum.hex());
    }
    reader.file().require_unchanged();
  }
  return checksum(as_bytes(Json(sums).dump()));
}

/// Where a LoRA run's base is now, if it is found, and otherwise where it was.
fs::path base_folder_of(const ModelSource& run) {
  if (!run.base_folder.empty()) return run.base_folder;
  Facts layout = run.checkpoint.value().manifest.layout;
  // The two may have moved together.
  const fs::path beside = run_folder_of(run.folder) / layout[kBaseFromRun];
  const bool moved = !layout[kBaseFromRun].empty() && !path_exists(layout[kBasePath]) && path_exists(beside);
  return moved ? beside : fs::path(layout[kBasePath]);
}

fs::path full_path(const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); }

}  // namespace

LoraBase LoraBase::of(const ModelSource& source, uint64_t seed) {
  if (source.is_lora_run()) {
    const bool drawn = detail::base_seed(*source.checkpoint).has_value();
    return {detail::recorded_base(*source.checkpoint),
            drawn ? fs::path() : full_path(base_folder_of(source))};
  }
  if (!source.has_weights()) return {fmt::format("{}{}", kDrawnBase, seed), {}};
  return {stored_fingerprint(source),
          full_path(source.checkpoint ? source.checkpoint->folder : source.folder)};
}

std::string LoraBase::name() const {
  const std::string cached = folder.parent_path().parent_path().filename();
  if (folder.parent_path().filename() != "snapshots" || !cached.starts_with("models--")) return folder;
  std::string name = cached.substr(std::string_view("models--").size());
  if (const size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  return name;
}

void record_lora(Options& options, const ModelSource& source) {
  const nn::LoraConfig& config = source.lora.value().config;
  const LoraBase base = LoraBase::of(source, options.seed);
  options.trained_only = true;
  options.model_facts.insert({{kLoraRank, fmt::to_string(config.rank)},
                              {kLoraAlpha, fmt::to_string(config.alpha)},
                              {kLoraTargets, Json(config.targets).dump()},
                              {kLoraStabilized, fmt::to_string(config.rank_stabilized)},
                              {kLoraTrained, Json(config.trained).dump()},
                              {kLoraBase, base.fingerprint}});
  options.settings[kLoraDropout] = fmt::to_string(config.dropout);
  if (base.folder.empty()) return;
  options.layout[kBasePath] = base.folder;
  options.layout[kBaseFromRun] = base.folder.lexically_relative(full_path(options.folder));
}

void pin_base(const ModelSource& source) {
  if (!source.checkpoint || source.is_lora_run()) return;
  const fs::path pin = source.checkpoint->folder / "lora-base.txt";
  try {
    if (!path_exists(pin))
      write_file(pin, "A LoRA run needs this checkpoint, and this file keeps it from being removed.\n");
  } catch (const Error& error) {
    logging::warning("the base's own run may remove it, so keep a copy: {}", error.what());
  }
}

std::optional<nn::LoraConfig> detail::lora_config_of(const Checkpoint& checkpoint) {
  Facts facts = checkpoint.manifest.model;
  if (!facts.contains(kLoraBase)) return {};
  facts.insert(checkpoint.manifest.settings.begin(), checkpoint.manifest.settings.end());
  const auto fact = [&](const char* key) {
    return Json::parse(facts[key],
                       fmt::format("{}: {}", (checkpoint.folder / "manifest.json").string(), key));
  };
  const auto words = [&](const char* key) {
    std::vector<std::string> all;
    for (const Json& word : fact(key).elements()) all.push_back(word.as<std::string>());
    return all;
  };
  return nn::LoraConfig{fact(kLoraRank).as_integer(1, nn::LoraConfig::kMaxRank),
                        fact(kLoraAlpha).as<double>(),
                        fact(kLoraDropout).as<float>(),
                        words(kLoraTargets),
                        fact(kLoraStabilized).as<bool>(),
                        words(kLoraTrained)};
}

std::string detail::recorded_base(const Checkpoint& checkpoint) {
  const auto found = checkpoint.manifest.model.find(kLoraBase);
  return found == checkpoint.manifest.model.end() ? "" : found->second;
}

std::optional<uint64_t> detail::base_seed(const Checkpoint& checkpoint) {
  const std::string base = recorded_base(checkpoint);
  if (!base.starts_with(kDrawnBase)) return {};
  return Json::parse(base.substr(kDrawnBase.size()), kLoraBase).as<uint64_t>();
}

ModelSource detail::open_base(const ModelSource& run) {
  const fs::path folder = base_folder_of(run);
  WG_REQUIRE(path_exists(folder),
             "{} holds only a LoRA adapter, and its base is not at {}; say where it is with --base DIR",
             run.folder.string(), printable(folder.string()));
  ModelSource base = ModelSource::open_folder(folder);
  WG_REQUIRE(
      base.has_weights() && !base.lora && stored_fingerprint(base) == recorded_base(run.checkpoint.value()),
      "{} is not the base that {} was trained on: its weights differ, or one is a run and the other its "
      "export. Name that one with --base DIR",
      printable(folder.string()), run.folder.string());
  return base;
}

}  // namespace wg::train
