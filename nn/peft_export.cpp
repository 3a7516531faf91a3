#include <algorithm>
#include <set>

#include <widegrad/core/safetensors.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/nn/export_folder.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/peft_names.h>

namespace wg::nn {
namespace {

namespace fs = std::filesystem;

/// In the weights' metadata, each other file of the export is this and its name, with its checksum.
constexpr std::string_view kPeftFileKey = "widegrad_file:";

/// The metadata of an earlier export to this folder. Refuses weights from anywhere else.
Metadata earlier_adapter(const fs::path& folder, const PeftOptions& options) {
  for (const char* name : {detail::kHfConfig, detail::kHfWeights, detail::kHfIndex}) {
    WG_REQUIRE(!path_exists(folder / name), "{} holds a model's {}; give the adapter a folder of its own",
               folder.string(), name);
  }
  detail::require_export_folder(folder);
  if (!path_exists(folder / kPeftWeights)) return {};
  Metadata metadata = SafetensorsReader(folder / kPeftWeights).metadata();
  WG_REQUIRE(metadata.contains(detail::kExportOriginKey),
             "{} holds an adapter that Widegrad did not export; choose another folder", folder.string());
  const bool own = !options.origin.empty() && metadata[detail::kExportOriginKey] == options.origin;
  WG_REQUIRE(own || options.overwrite,
             "{} holds the adapter of another run; choose another folder, or ask to overwrite it",
             folder.string());
  return metadata;
}

/// The end of a module's name that is the same under a wrapper and in the text model alone.
std::string within_text_model(const std::string& name) {
  return name.substr(name.starts_with(detail::kWrappedStart) ? detail::kWrappedStart.size() : 0);
}

}  // namespace

void write_peft_folder(const Adapter& adapter, const ModelSpec& spec, const fs::path& folder,
                       const PeftOptions& options) {
  const LoraConfig& config = adapter.config;
  const detail::PeftNames names(spec);
  std::map<std::string, Tensor> tensors;
  const auto add = [&](const std::string& key, const std::string& parameter) -> Tensor& {
    WG_REQUIRE(adapter.weights.contains(parameter), "the adapter lacks '{}'", parameter);
    tensors[key] = kernels::contiguous(kernels::cast(adapter.weights.at(parameter), options.dtype));
    WG_REQUIRE(kernels::count_non_finite(tensors[key]) == 0,
               "cannot export '{}': in {} it holds a NaN or an infinity", parameter, options.dtype);
    return tensors[key];
  };
  const std::vector<LoraSite> chosen = select_sites(names.sites, config.targets);
  std::vector<std::string> modules, stacks;
  for (const LoraSite& site : chosen) {
    const std::string module = names.module_of(site, chosen);
    Tensor& a = add(detail::peft_key(module, "lora_A.weight"), site.a());
    Tensor& b = add(detail::peft_key(module, "lora_B.weight"), site.b());
    const bool is_stack = names.stacks.contains(site.name);
    (is_stack ? stacks : modules).push_back(within_text_model(site.name));
    if (!is_stack) continue;
    // PEFT has A as [experts * rank, in], and B as [out, rank * experts].
    a = a.view({-1, a.size(2)});
    b = kernels::contiguous(b.transpose(0, 1).transpose(1, 2)).view({b.size(1), -1});
  }
  // Beside experts, PEFT would take a short name such as "down_proj" for theirs too.
  if (names.stacks.empty()) modules = targets_for(chosen, names.sites);
  std::set<std::string> saved;
  for (const std::string& name : config.trained) {
    const size_t before = tensors.size();
    for (const auto& [module, kind, parameter] : names.wholes) {
      if (parameter != name) continue;
      add(detail::peft_key(module, kind), name);
      saved.insert(within_text_model(module));
    }
    WG_REQUIRE(tensors.size() > before, "PEFT's files have no place for the whole of '{}'; merge the adapter",
               name);
  }
  Json::Members rows;
  for (const auto& [name, ids] : config.rows) {
    // PEFT gives a tied head the embedding's by itself.
    const auto table = std::ranges::find(names.wholes, name, &detail::PeftNames::Whole::parameter);
    WG_REQUIRE(table != names.wholes.end(), "PEFT's files have no place for rows of '{}'; merge the adapter",
               name);
    add(detail::peft_key(table->module, detail::kPeftRows), TokenRows::parameter_for(name));
    rows.emplace_back(table->module.substr(table->module.rfind('.') + 1), ids);
  }
  // They keep their dtype, since a router's bias moves by less than bf16 can tell.
  for (const auto& [name, value] : adapter.buffers) {
    WG_REQUIRE(names.buffer_keys.contains(name), "the model has no buffer '{}'", name);
    tensors[names.buffer_keys.at(name)] = kernels::contiguous(value);
  }

  if (names.loads_both_ways) {
    for (const auto& [key, value] : std::map(tensors)) tensors.emplace(detail::text_model_key(key), value);
  }

  std::map<std::string, std::string> files = options.files;
  files.erase(detail::kHfConfig);
  Json::Members settings = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", options.base_name.empty() ? Json() : Json(options.base_name)},
      {"r", config.rank},
      {"lora_alpha", Json::parse(fmt::to_string(config.alpha), "alpha")},
      // PEFT refuses dropout on experts.
      {"lora_dropout", Json::parse(fmt::to_string(stacks.empty() ? config.dropout : 0), "dropout")},
      {"use_rslora", config.rank_stabilized},
      {"target_modules", modules},
      {"modules_to_save", saved.empty() ? Json() : Json(std::vector(saved.begin(), saved.end()))},
      {"fan_in_fan_out", names.transposed},
      {"bias", "none"},
      {"inference_mode", true}};
  if (!stacks.empty())
    settings.insert(settings.end(), {{"target_parameters", stacks}, {"peft_version", "0.19.0"}});
  if (!rows.empty()) settings.emplace_back("trainable_token_indices", Json::object(rows));
  if (!names.other_modules.empty()) settings.emplace_back("exclude_modules", names.other_modules);
  files[kPeftConfig] = Json::object(settings).dump(2) + "\n";

  Metadata earlier = earlier_adapter(folder, options);
  Metadata metadata = {
      {"format", "pt"}, {detail::kExportOriginKey, options.origin}, {detail::kPeftBaseKey, options.base}};
  const auto key_of = [](const std::string& name) { return std::string(kPeftFileKey) + name; };
  const auto as_exported = [&](const std::string& name) {
    return path_exists(folder / name) && file_checksum(folder / name) == earlier[key_of(name)];
  };
  for (const auto& [name, bytes] : files) {
    const std::string sum = metadata[key_of(name)] = checksum(as_bytes(bytes));
    WG_REQUIRE(!path_exists(folder / name) || as_exported(name) || file_checksum(folder / name) == sum,
               "{} is not from an export, and would be lost; move it away or choose another folder",
               (folder / name).string());
  }
  make_folder(folder);
  save_safetensors(folder / kPeftWeights, tensors, metadata);
  for (const auto& [name, bytes] : files) write_file(folder / name, bytes);
  for (const char* name : detail::kHfCompanions) {
    if (!files.contains(name) && as_exported(name)) fs::remove(folder / name);
  }
}

}  // namespace wg::nn
