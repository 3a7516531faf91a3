#include <set>

#include <widegrad/apps/jobs/lora_base.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/export_folder.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

/// Covers each tensor's name, dtype, shape and bytes, and not how they are split into files.
std::string stored_fingerprint(const ModelSource& base) {
  Facts sums;
  if (base.checkpoint) {
    const Manifest& manifest = base.checkpoint->manifest;
    for (const Manifest::File& file : manifest.files) sums[file.name] = file.checksum;
    if (manifest.buffers) sums[manifest.buffers->name] = manifest.buffers->checksum;
    return checksum(as_bytes(Json(sums).dump()));
  }
  for (const fs::path& file : nn::detail::hf_weight_files(base.folder)) {
    const SafetensorsReader reader(file);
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
  const LoraBase& base = run.record.lora.value().base;
  // The two may have moved together.
  const fs::path beside = run_folder_of(run.folder) / base.folder_from_run;
  const bool moved = !base.folder_from_run.empty() && !path_exists(base.folder) && path_exists(beside);
  return moved ? beside : base.folder;
}

fs::path full_path(const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); }

/// Empty for a base that is drawn.
fs::path stored_base_folder(const ModelSource& source) {
  if (source.record.lora)
    return source.record.lora->base.seed() ? fs::path() : full_path(base_folder_of(source));
  if (!source.has_weights()) return {};
  return full_path(source.checkpoint ? source.checkpoint->folder : source.folder);
}

}  // namespace

LoraBase base_of(const ModelSource& source, uint64_t seed) {
  if (source.record.lora) return {source.record.lora->base.fingerprint, stored_base_folder(source)};
  if (!source.has_weights()) return LoraBase::drawn_from(seed);
  return {stored_fingerprint(source), stored_base_folder(source)};
}

std::string peft_name(const LoraBase& base) {
  return base.folder.empty() ? "" : hub_name(base.folder).value_or(shareable_path(base.folder));
}

BasePin::BasePin(const ModelSource& source)
    : BasePin(source.lora ? stored_base_folder(source) : fs::path(), !source.record.lora) {}

BasePin BasePin::of_weights(const ModelSource& source) {
  return {source.is_preset() ? fs::path()
                             : full_path(source.checkpoint ? source.checkpoint->folder : source.folder),
          true};
}

BasePin::BasePin(const fs::path& folder, bool has_to_exist) {
  if (folder.empty()) return;
  path_ = folder / nn::detail::kLoraBaseFile;
  const fs::path weights = folder / nn::detail::kHfWeights;
  const bool is_export = !hub_name(folder) && nn::detail::export_origin(weights);
  try {
    if ((is_export || is_checkpoint_folder(folder)) && !path_exists(path_))
      unfinished_ = std::make_unique<AtomicFile>(path_);
  } catch (const Error& error) {
    if (path_exists(folder))
      logging::warning("the base's own run may remove or replace it, so keep a copy: {}", error.what());
  }
  // An export looks for the pin once it has begun to write, so one of the two sees the other.
  WG_REQUIRE(!is_being_written(weights), "the base {} is being exported to; start again once that is done",
             folder.string());
  WG_REQUIRE(!has_to_exist || path_exists(folder),
             "the base {} has just been removed by its run; start again", folder.string());
}

void BasePin::keep() const {
  if (unfinished_)
    write_file(path_,
               "A run needs these weights as its base or its companion, and this file keeps them from being "
               "removed or replaced.\n");
}

ModelSource open_base(const ModelSource& run) {
  const fs::path folder = base_folder_of(run);
  WG_REQUIRE(path_exists(folder),
             "{} holds only a LoRA adapter, and its base is not at {}; say where it is with --base DIR",
             run.folder.string(), printable(folder.string()));
  ModelSource base = ModelSource::open_folder(folder);
  WG_REQUIRE(
      base.has_weights() && !base.lora &&
          stored_fingerprint(base) == run.record.lora.value().base.fingerprint,
      "{} is not the base that {} was trained on: its weights differ, or one is a run and the other its "
      "export. Name that one with --base DIR",
      printable(folder.string()), run.folder.string());
  return base;
}

}  // namespace wg::train
