#include <algorithm>

#include <widegrad/core/text.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/nn/config_keys.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::nn::detail {

Json with_text_ids(const Json& config) {
  if (!config.has("text_config")) return config;
  ConfigKeys keys(config);
  for (const char* key : kHfTokenIds)
    if (!keys.has(key) && config["text_config"].has(key)) keys.set(key, config["text_config"][key]);
  return Json::parse(Json(keys.values).dump(), config.source());
}

std::string text_model_name(std::string_view name) {
  const auto strip = [&](std::string_view start) {
    const bool found = name.starts_with(start);
    if (found) name.remove_prefix(start.size());
    return found;
  };
  if (!strip("model.language_model.") && !strip("language_model.")) return std::string(name);
  strip("model.");
  return fmt::format("{}{}", name == kHfHead ? "" : "model.", name);
}

std::vector<HfTensor> experts_apart(const HfTensor& tensor) {
  const std::string& name = tensor.name;
  const Tensor& stack = tensor.view;
  const bool gated = name.ends_with(".experts.gate_up_proj");
  if (stack.rank() != 3 || (!gated && !name.ends_with(".experts.down_proj"))) return {tensor};
  std::vector<HfTensor> all;
  for (int64_t expert = 0; expert < stack.size(0); ++expert) {
    const auto add = [&](const char* part, int64_t begin, int64_t end) {
      all.push_back({fmt::format("{}.{}.{}.weight", name.substr(0, name.rfind('.')), expert, part),
                     stack.select(0, expert).slice(0, begin, end)});
    };
    const int64_t rows = stack.size(1);
    if (gated) add("gate_proj", 0, rows / 2);
    add(gated ? "up_proj" : "down_proj", gated ? rows / 2 : 0, rows);
  }
  return all;
}

bool is_other_part(const HfMapping& mapping, std::string_view name) {
  if (name.starts_with("model.")) name.remove_prefix(std::string_view("model.").size());
  return std::ranges::count(mapping.other_parts, name.substr(0, name.find('.'))) > 0;
}

std::vector<StoredWeight> other_tensors(const HfMapping& mapping, const std::filesystem::path& folder) {
  std::vector<StoredWeight> all;
  if (mapping.other_parts.empty()) return all;
  for (const std::filesystem::path& path : hf_weight_files(folder)) {
    const auto file = std::make_shared<const SafetensorsReader>(path);
    for (const auto& stored : file->tensors())
      if (is_other_part(mapping, stored.first)) all.push_back({file, stored.first});
  }
  return all;
}

std::vector<TensorSpec> specs_of(const std::vector<StoredWeight>& tensors) {
  std::vector<TensorSpec> specs;
  for (const auto& [file, name] : tensors) {
    const StoredTensor& stored = file->at(name);
    WG_REQUIRE(stored.dtype, "{}: tensor '{}' is {}, which Widegrad cannot copy",
               file->file().path().string(), excerpt(name), excerpt(stored.stored_dtype));
    specs.push_back({name, *stored.dtype, stored.shape});
  }
  return specs;
}

void write_stored(SafetensorsWriter& writer, const std::vector<StoredWeight>& tensors) {
  for (const auto& [file, name] : tensors) writer.write(file->read(name));
}

const HfMapping& require_hf_mapping(const ModelSpec& spec, std::string_view purpose) {
  const Architecture& architecture = spec.architecture();
  if (architecture.hugging_face) return *architecture.hugging_face;
  refuse("cannot {}: the architecture '{}' gives no mapping to Hugging Face's files", purpose,
         architecture.name);
}

std::vector<HfTensor> all_hf_tensors(const LanguageModel& model, const ModelSpec& spec) {
  std::vector<HfTensor> tensors = require_hf_mapping(spec, "name the weights").tensors(model, spec.config());
  // Mappings tend to follow the model's order, so each search goes on from where the last one ended.
  size_t next = 0;
  const auto require_mapped = [&](const std::string& name, const Tensor& whole) {
    int64_t mapped = 0;
    for (size_t seen = 0; seen < tensors.size() && mapped < whole.numel(); ++seen) {
      const Tensor& view = tensors[next++ % tensors.size()].view;
      mapped += kernels::may_overlap(view, whole) ? view.numel() : 0;
    }
    WG_REQUIRE(mapped >= whole.numel(),
               "the Hugging Face mapping of '{}' has views of only {} of the {} values in '{}'",
               spec.architecture().name, mapped, whole.numel(), name);
  };
  for (const auto& [name, variable] : model.parameters()) require_mapped(name, variable.value());
  // What a router remembers of the last step is no part of what it computes.
  for (const auto& [name, value] : model.buffers())
    if (!name.ends_with("router.shares")) require_mapped(name, value);
  return tensors;
}

}  // namespace wg::nn::detail
