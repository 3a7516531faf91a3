#include <algorithm>
#include <set>

#include <widegrad/core/json.h>
#include <widegrad/core/safetensors.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/nn/export_folder.h>
#include <widegrad/nn/family_files.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::nn {
namespace {

namespace fs = std::filesystem;

/// In the weights' metadata: the other files of the export, each with its checksum, as a JSON object.
constexpr const char* kExportedFilesKey = "widegrad_files";
/// A tensor is converted and checked in slices of this many, since each of those makes a copy.
constexpr int64_t kExportElements = int64_t{1} << 22;

/// File names with their contents, or with their checksums.
using NamedFiles = std::map<std::string, std::string>;

/// `own` with the dtype, and the special tokens of `original`.
ConfigKeys stamped_config(const Json& own, DType dtype, const Json& original) {
  ConfigKeys keys(own);
  for (const char* key : {"dtype", "torch_dtype"})
    keys.set(key, for_float("config.json", dtype, "float32", "bfloat16", "float16"));
  // An id that is not given is written as null, or transformers would fill in that of its own tokenizer.
  for (const char* key : detail::kHfTokenIds)
    keys.values.emplace(key, original.has(key) ? original[key] : Json());
  if (keys.has("text_config"))
    keys.set("text_config", stamped_config(own["text_config"], dtype, original).values);
  return keys;
}

std::string hf_config_text(const Json& own, DType dtype, const NamedFiles& files) {
  const Json original =
      files.contains(detail::kHfConfig)
          ? detail::with_text_ids(Json::parse(files.at(detail::kHfConfig), detail::kHfConfig))
          : Json::object({});
  ConfigKeys keys = stamped_config(own, dtype, original);
  if (original.has(detail::kHfRunKey)) keys.set(detail::kHfRunKey, original[detail::kHfRunKey]);
  return Json(keys.values).dump(2) + "\n";
}

/// What an earlier export to this folder wrote beside its weights. Refuses weights from anywhere else.
NamedFiles earlier_export(const fs::path& folder, const ExportOptions& options) {
  const fs::path weights = folder / detail::kHfWeights;
  if (!path_exists(weights) && !path_exists(folder / detail::kHfIndex)) return {};
  Metadata metadata;
  try {
    if (!path_exists(folder / detail::kHfIndex)) metadata = SafetensorsReader(weights).metadata();
  } catch (const InputError&) {
    // Unreadable weights are not known to be an export's either.
  }
  WG_REQUIRE(metadata.contains(kExportedFilesKey),
             "{} holds a model that Widegrad did not export; choose another folder", folder.string());
  WG_REQUIRE(
      options.overwrite || (!options.origin.empty() && metadata[detail::kExportOriginKey] == options.origin),
      "{} holds the export of another model; choose another folder, or ask to overwrite it", folder.string());
  NamedFiles sums;
  for (const auto& [name, sum] : Json::parse(metadata[kExportedFilesKey], weights.string()).members()) {
    sums[name] = sum.as<std::string>();
  }
  return sums;
}

/// Refuses to go on if a file would be lost, and returns those of an earlier export that this one lacks.
std::vector<fs::path> check_export_folder(const fs::path& folder, const NamedFiles& files,
                                          const ExportOptions& options) {
  detail::require_export_folder(folder);
  NamedFiles earlier = earlier_export(folder, options);
  std::set<std::string> names(detail::kHfCompanions.begin(), detail::kHfCompanions.end());
  for (const auto& file : files) names.insert(file.first);
  std::vector<fs::path> stale;
  for (const std::string& name : names) {
    const fs::path path = folder / name;
    if (!path_exists(path)) continue;
    const std::string sum = file_checksum(path);
    const bool exported = earlier[name] == sum;
    if (files.contains(name)) {
      WG_REQUIRE(exported || sum == checksum(as_bytes(files.at(name))),
                 "{} is not as an export left it, and would be lost; move it away or choose another folder",
                 path.string());
    } else if (exported) {
      stale.push_back(path);
    }
  }
  return stale;
}

/// What keeps its dtype in an export: buffers, since a router's bias moves by less than bf16 can tell, and
/// parameters whose layer asks for fp32.
std::vector<NamedBuffer> unrounded_tensors(const Module& model) {
  std::vector<NamedBuffer> all = model.buffers();
  for (const auto& [name, variable] : model.parameters())
    if (variable.kept_dtype() == DType::fp32) all.push_back({name, variable.value()});
  return all;
}

void write_hf_weights(const std::vector<HfTensor>& tensors, const std::vector<NamedBuffer>& unrounded,
                      const std::vector<detail::StoredWeight>& others, const fs::path& path, DType dtype,
                      const NamedFiles& files, const std::string& origin) {
  NamedFiles sums;
  for (const auto& [name, bytes] : files) sums[name] = checksum(as_bytes(bytes));
  const auto stored_dtype = [&](const Tensor& view) {
    const auto holds_it = [&](const NamedBuffer& each) { return kernels::may_overlap(each.value, view); };
    return is_float(view.dtype()) && std::ranges::none_of(unrounded, holds_it) ? dtype : view.dtype();
  };
  std::vector<TensorSpec> specs = detail::specs_of(others);
  for (const auto& [name, view] : tensors) specs.push_back({name, stored_dtype(view), view.shape()});

  SafetensorsWriter writer(
      path, specs,
      {{"format", "pt"}, {detail::kExportOriginKey, origin}, {kExportedFilesKey, Json(sums).line()}});
  // A LoRA run that starts from now on sees this writer.
  detail::require_export_folder(path.parent_path());
  detail::write_stored(writer, others);
  for (const auto& [name, view] : tensors) {
    const Tensor values = kernels::values_of(view).view({view.numel()});
    for (int64_t begin = 0; begin < values.numel(); begin += kExportElements) {
      const Tensor piece = kernels::cast(
          values.slice(0, begin, std::min(begin + kExportElements, values.numel())), stored_dtype(view));
      WG_REQUIRE(!is_float(view.dtype()) || kernels::count_non_finite(piece) == 0,
                 "cannot export '{}': in {} it holds a NaN or an infinity", name, dtype);
      writer.write(piece);
    }
  }
  writer.commit();
}

}  // namespace

void export_hf_model(const LanguageModel& model, const ModelSpec& spec, const fs::path& folder,
                     const ExportOptions& options) {
  const HfMapping& mapping = detail::require_hf_mapping(spec, "export");
  const DType dtype = options.dtype.value_or(model.dtype());
  WG_REQUIRE(is_float(dtype), "weights are exported as fp32, bf16 or fp16, got {}", dtype);
  const std::vector<std::string> custom = spec.custom_layers(model);
  WG_REQUIRE(
      custom.empty(),
      "cannot export a model with custom layers, such as {}, which transformers lacks; use save_weights()",
      custom.front());
  const std::vector<detail::StoredWeight> others =
      options.other_parts.empty() ? std::vector<detail::StoredWeight>()
                                  : detail::other_tensors(mapping, resolve_hf_folder(options.other_parts));
  const ModelSpec written =
      others.empty() && spec.config().has(detail::kWrapperKey) ? spec.with(detail::kWrapperKey, {}) : spec;
  NamedFiles files = options.files;
  files[detail::kHfConfig] = hf_config_text(mapping.write_config(written.config()), dtype, files);
  std::vector<HfTensor> tensors;
  for (const HfTensor& tensor : detail::all_hf_tensors(model, written))
    std::ranges::copy(mapping.as_stored ? mapping.as_stored(tensor, written.config()) : std::vector{tensor},
                      std::back_inserter(tensors));

  const std::vector<fs::path> stale = check_export_folder(folder, files, options);
  make_folder(folder);
  // The weights go first: they are the file that a full disk stops, and then an earlier export is still
  // whole.
  write_hf_weights(tensors, unrounded_tensors(model), others, folder / detail::kHfWeights, dtype, files,
                   options.origin);
  for (const auto& [name, bytes] : files) write_file(folder / name, bytes);
  for (const fs::path& path : stale) {
    std::error_code error;
    if (!fs::remove(path, error) && error) throw_write_error(path, error.value());
  }
}

}  // namespace wg::nn
