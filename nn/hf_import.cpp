#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include <widegrad/core/text.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/stored_weight.h>

namespace wg::nn {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxHfConfigBytes = 16 << 20;

fs::path file_named(const fs::path& folder, const Json& value) {
  const auto name = value.as<std::string>();
  if (name.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos || name == "..")
    value.reject(fmt::format("names '{}', which is not a file in the same folder", excerpt(name)));
  return folder / name;
}

std::set<fs::path> indexed_files(const fs::path& index) {
  const Json map = Json::read(index)["weight_map"];
  std::set<fs::path> files;
  for (const auto& entry : map.members()) files.insert(file_named(index.parent_path(), entry.second));
  if (files.empty()) map.reject("is empty");
  return files;
}

/// Masks and RoPE frequencies, which older releases of transformers saved beside the weights.
bool is_hf_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq");
}

using HfWeightMap = std::map<std::string, detail::StoredWeight>;

/// The files' weights but for the other parts, under the names that a text model with a head gives them.
HfWeightMap list_hf_weights(const std::set<fs::path>& files, const std::vector<HfTensor>& wanted,
                            const HfMapping& mapping) {
  // A model that was saved without its head lacks the first part of each name, such as "model.".
  const std::string prefix = wanted[0].name.substr(0, wanted[0].name.find('.') + 1);
  std::set<std::string> names;
  for (const HfTensor& tensor : wanted) {
    names.insert(tensor.name);
    for (const HfTensor& part : detail::experts_apart(tensor)) names.insert(part.name);
  }
  HfWeightMap weights;
  for (const fs::path& path : files) {
    const auto file = std::make_shared<const SafetensorsReader>(path);
    for (const auto& stored : file->tensors()) {
      const std::string name = detail::text_model_name(stored.first);
      if (!names.contains(name) && (is_hf_buffer(name) || detail::is_other_part(mapping, name))) continue;
      const std::string full = !names.contains(name) && names.contains(prefix + name) ? prefix + name : name;
      const auto [first, fresh] = weights.try_emplace(full, detail::StoredWeight{file, stored.first});
      WG_REQUIRE(fresh, "{}: tensor '{}' repeats '{}' of {}", path.string(), excerpt(stored.first),
                 excerpt(first->second.name), first->second.file->file().path().string());
    }
  }
  return weights;
}

bool same_stored_values(const detail::StoredWeight& a, const detail::StoredWeight& b, const Shape& shape) {
  Tensor row_a = Tensor::empty({shape[1]}), row_b = Tensor::empty({shape[1]});
  for (int64_t first = 0; first < shape.numel(); first += shape[1]) {
    a.file->read_into(row_a, a.name, first);
    b.file->read_into(row_b, b.name, first);
    if (memcmp(row_a.bytes(), row_b.bytes(), row_a.nbytes()) != 0) return false;
  }
  return true;
}

/// A tied matrix may be stored under either of its names, or under both.
void merge_tied_head(HfWeightMap& weights, const HfTensor& embedding) {
  const auto head = weights.extract(detail::kHfHead);
  if (head.empty()) return;
  const auto [stored, only_head] = weights.try_emplace(embedding.name, head.mapped());
  if (only_head) return;
  head.mapped().require_like(embedding.view);
  stored->second.require_like(embedding.view);
  WG_REQUIRE(same_stored_values(head.mapped(), stored->second, embedding.view.shape()),
             "{}: {} differs from {} although the config ties them; set tie_word_embeddings to false",
             head.mapped().file->file().path().string(), detail::kHfHead, stored->second.name);
}

void read_hf_tensors(std::vector<HfTensor> tensors, const HfMapping& mapping, const Linear& head,
                     const fs::path& folder) {
  WG_REQUIRE(has_hf_weights(folder), "{} has no weights: there is neither {} nor {}", folder.string(),
             detail::kHfWeights, detail::kHfIndex);
  for (HfTensor& tensor : tensors) tensor.name = detail::text_model_name(tensor.name);
  const HfTensor& embedding = tensors.at(0);
  HfWeightMap unused = list_hf_weights(detail::hf_weight_files(resolve_hf_folder(folder)), tensors, mapping);
  if (kernels::may_overlap(embedding.view, head.weight().value())) merge_tied_head(unused, embedding);

  std::vector<std::pair<detail::StoredWeight, Tensor>> reads;
  for (const HfTensor& tensor : tensors) {
    for (const auto& [name, view] :
         unused.contains(tensor.name) ? std::vector{tensor} : detail::experts_apart(tensor)) {
      const auto stored = unused.extract(name);
      WG_REQUIRE(!stored.empty(), "{}: the weights lack the tensor '{}', which the config calls for",
                 folder.string(), name);
      stored.mapped().require_like(view);
      reads.emplace_back(stored.mapped(), view);
    }
  }
  if (!unused.empty()) {
    const detail::StoredWeight& extra = unused.begin()->second;
    refuse("{}: the config has no place for the tensor '{}'; are these another model's weights?",
           extra.file->file().path().string(), excerpt(extra.name));
  }
  for (const auto& [stored, view] : reads) stored.read_into(view);
}

}  // namespace

std::set<fs::path> detail::hf_weight_files(const fs::path& folder) {
  if (path_exists(folder / kHfConfig)) {
    const Json config =
        Json::parse(read_text(folder / kHfConfig, kMaxHfConfigBytes), (folder / kHfConfig).string());
    if (config.has("transformers_weights")) {
      const fs::path named = file_named(folder, config["transformers_weights"]);
      return named.string().ends_with(".index.json") ? indexed_files(named) : std::set{named};
    }
  }
  if (path_exists(folder / kHfWeights)) return {folder / kHfWeights};
  if (path_exists(folder / kHfIndex)) return indexed_files(folder / kHfIndex);

  // Starting from scratch beside weights that the user meant would be a silent wrong result.
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    const auto ends = [&](std::string_view suffix) { return name.ends_with(suffix); };
    WG_REQUIRE(!ends(".safetensors"), "{} has {} but neither {} nor {}; fetch the whole model",
               folder.string(), excerpt(name), detail::kHfWeights, detail::kHfIndex);
    WG_REQUIRE(
        !name.starts_with("pytorch_model") &&
            std::ranges::none_of(std::array{".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".onnx"},
                                 ends),
        "{} has its weights in {}, and Widegrad reads only safetensors; fetch {} or save the model again "
        "with transformers' save_pretrained()",
        folder.string(), excerpt(name), detail::kHfWeights);
  }
  WG_REQUIRE(!error, "cannot list {}: {}", folder.string(), error.message());
  return {};
}

fs::path resolve_hf_folder(const fs::path& path) {
  std::error_code ignored;
  WG_REQUIRE(fs::is_directory(path, ignored),
             "{} is not a folder; give the folder that holds config.json, after downloading the model",
             path.string());
  const fs::path branch = path / "refs" / "main";
  if (path_exists(path / detail::kHfConfig) || !path_exists(branch)) return path;
  std::string commit = read_text(branch, 1024);
  commit.erase(commit.find_last_not_of(" \r\n") + 1);
  WG_REQUIRE(!commit.empty() && commit.find_first_not_of("0123456789abcdef") == std::string::npos &&
                 fs::is_directory(path / "snapshots" / commit, ignored),
             "{} names '{}', which is not in snapshots/; download the model again", branch.string(),
             excerpt(commit));
  return path / "snapshots" / commit;
}

ModelSpec read_hf_spec(const fs::path& folder) {
  const fs::path file = resolve_hf_folder(folder) / detail::kHfConfig;
  const Json json = Json::parse(read_text(file, kMaxHfConfigBytes), file.string());
  const auto type = json.get<std::string>("model_type");
  std::vector<std::string> known;
  for (const Architecture& architecture : architectures()) {
    const std::optional<HfMapping>& mapping = architecture.hugging_face;
    if (mapping && std::ranges::count(mapping->model_types, type) > 0) {
      return {architecture.name, mapping->read_config(json).members(), file.string()};
    }
    std::ranges::copy(mapping ? mapping->model_types : std::vector{architecture.name},
                      std::back_inserter(known));
  }
  if (find_architecture(type) == nullptr) {
    json["model_type"].reject(fmt::format("is \"{}\", which this program does not implement; it supports {}",
                                          excerpt(type), fmt::join(known, ", ")));
  }
  Json::Members config = json.members();
  std::erase_if(config, [](const auto& member) {
    return member.first == "model_type" || std::ranges::count(detail::kHfTokenIds, member.first) > 0;
  });
  return {type, config, file.string()};
}

bool has_hf_weights(const fs::path& folder) {
  const std::set<fs::path> files = detail::hf_weight_files(resolve_hf_folder(folder));
  for (const fs::path& file : files) {
    std::error_code ignored;
    WG_REQUIRE(fs::is_regular_file(file, ignored), "{} is missing or a broken link; download the model again",
               file.string());
  }
  return !files.empty();
}

void load_hf_weights(LanguageModel& model, const ModelSpec& spec, const fs::path& folder) {
  const HfMapping& mapping = detail::require_hf_mapping(spec, "read the weights in " + folder.string());
  read_hf_tensors(detail::all_hf_tensors(model, spec), mapping, model.head(), folder);
}

Gpt load_hf_model(const fs::path& folder, ModelOptions options) {
  // Custom layers may have parameters beyond those in the files.
  options.initialize = options.make_attention || options.make_mlp;
  const ModelSpec spec = read_hf_spec(folder);
  Gpt model(gpt_config(spec), options);
  const HfMapping& mapping = detail::require_hf_mapping(spec, "read the weights");
  read_hf_tensors(mapping.tensors(model, spec.config()), mapping, model.head(), folder);
  return model;
}

std::vector<int32_t> read_hf_stop_ids(const fs::path& folder) {
  std::vector<int32_t> ids;
  for (const char* name : {detail::kHfGenerationConfig, detail::kHfConfig}) {
    const fs::path file = resolve_hf_folder(folder) / name;
    if (!ids.empty() || !path_exists(file)) continue;
    const Json json = detail::with_text_ids(Json::read(file));
    if (!json.has("eos_token_id")) continue;
    const Json value = json["eos_token_id"];
    for (const Json& id : value.is_array() ? value.elements() : std::vector{value})
      ids.push_back(id.as<int>());
  }
  return ids;
}

}  // namespace wg::nn
