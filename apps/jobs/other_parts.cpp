#include <widegrad/apps/jobs/lora_base.h>
#include <widegrad/apps/jobs/other_parts.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/family_files.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::train {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOtherPartsFolder = "other-parts";
constexpr const char* kOtherPartsSum = "checksum";

bool may_have_other_parts(const ModelSource& source) {
  const std::optional<nn::HfMapping>& mapping = source.spec.architecture().hugging_face;
  return mapping && !mapping->other_parts.empty() && source.has_weights();
}

}  // namespace

fs::path other_parts_of(const ModelSource& source) {
  if (!may_have_other_parts(source)) return {};
  if (source.record.lora) {
    const fs::path base = base_of(source).folder;
    return base.empty() ? base : other_parts_of(ModelSource::open_folder(base));
  }
  if (!source.checkpoint) return source.folder;

  fs::path copy = run_folder_of(source.folder) / kOtherPartsFolder;
  const fs::path weights = copy / nn::detail::kHfWeights;
  // A job always leaves one for a wrapped model, which may be empty.
  const bool needed =
      source.spec.config().has(nn::detail::kWrapperKey) && !source.record.initial_weights.empty();
  if (!needed && !path_exists(copy)) return {};
  const bool whole =
      path_exists(copy / kOtherPartsSum)
          ? path_exists(weights) && read_text(copy / kOtherPartsSum, 1024) == file_checksum(weights)
          : path_exists(copy) && !nn::detail::hf_weight_files(copy).empty();
  WG_REQUIRE(whole,
             "{}, which has the model's untrained parts such as a vision tower, is missing or damaged; put a "
             "link to the original model's folder in its place",
             shown_path(copy));
  return copy;
}

data::TokenizerFiles processor_files(const fs::path& folder) {
  data::TokenizerFiles files;
  for (const char* name : nn::detail::kHfCompanions) {
    if (!folder.empty() && nn::detail::is_processor_file(name) && path_exists(folder / name))
      files[name] = read_text(folder / name, kMaxJsonBytes);
  }
  return files;
}

OtherParts::OtherParts(const ModelSource& source)
    : from_(source.lora ? fs::path() : other_parts_of(source)),
      processor_(processor_files(from_)),
      wrapped_(!source.lora && source.spec.config().has(nn::detail::kWrapperKey)) {
  if (!from_.empty())
    tensors_ =
        nn::detail::other_tensors(nn::detail::require_hf_mapping(source.spec, "copy its parts"), from_);
}

void OtherParts::keep_in(const fs::path& run) const {
  const fs::path to = run / kOtherPartsFolder;
  if (tensors_.empty() && !wrapped_ && !path_exists(to / kOtherPartsSum)) return;
  if (std::error_code ignored; !from_.empty() && fs::equivalent(from_, to, ignored)) return;
  // What a link leads to is not the run's.
  if (fs::is_symlink(to)) fs::remove(to);
  for (const auto& earlier : processor_files(to)) fs::remove(to / earlier.first);
  for (const fs::path& path : {to / kOtherPartsSum, to / nn::detail::kHfWeights, to}) {
    std::error_code absent_or_not_empty;
    fs::remove(path, absent_or_not_empty);
  }
  if (tensors_.empty() && !wrapped_) return;
  make_folder(to);
  for (const auto& [name, text] : processor_) write_file(to / name, text);
  SafetensorsWriter writer(to / nn::detail::kHfWeights, nn::detail::specs_of(tensors_), {{"format", "pt"}});
  nn::detail::write_stored(writer, tensors_);
  write_file(to / kOtherPartsSum, writer.commit());
}

}  // namespace wg::train
