// Job::export_to()
#include <set>

#include <widegrad/apps/jobs/export_origin.h>
#include <widegrad/apps/jobs/lora_base.h>
#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/jobs/other_parts.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/run/signals.h>
#include <widegrad/apps/text/built_in_formats.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/apps/text/word_splitter.h>
#include <widegrad/core/log.h>
#include <widegrad/nn/export_folder.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/peft.h>

namespace wg::train {
namespace {

using nn::detail::kHfConfig, nn::detail::kHfGenerationConfig, nn::detail::kHfRunKey;

void set_key(data::TokenizerFiles& files, const char* name, const char* key, const Json& value) {
  data::JsonFields fields = data::fields_of(data::parse_file(files, name, ""));
  fields[key] = value;
  fields.erase("_from_model_config");  // with this mark, transformers 4 may prefer the model's config
  files[name] = Json(fields).dump(2) + "\n";
}

/// Some releases of transformers record where they loaded each file from, which means nothing elsewhere.
data::TokenizerFiles files_to_share(const TokenizerSource& tokenizer) {
  if (!tokenizer.has_files()) return {};
  data::TokenizerFiles files = tokenizer.files();
  for (const char* name : {data::kTokenizerConfig, kHfGenerationConfig}) {
    if (!files.contains(name)) continue;
    data::JsonFields fields = data::fields_of(data::parse_file(files, name, ""));
    const auto is_place = [](const auto& field) {
      const std::string& key = field.first;
      return key.ends_with("name_or_path") || key.ends_with("_file") || key.ends_with("_dir");
    };
    if (std::erase_if(fields, is_place) > 0) files[name] = Json(fields).dump(2) + "\n";
  }
  return files;
}

/// llama.cpp and PEFT's users stop at the tokenizer's end of text alone, so after chats that is the end of a
/// turn.
TokenizerSource ending_turns(const TokenizerSource& files, const ModelSource& source) {
  if (!source.checkpoint || !source.checkpoint->manifest.job.contains(kEndOfTurnFact)) return files;
  const std::string& token = source.checkpoint->manifest.job.at(kEndOfTurnFact);
  if (!token.empty()) return files.ending_with(token);
  // A run of 0.1.0 did not record it, and had a built-in format.
  const std::optional<data::TurnFormat> turns = data::matching_format(files.tokenizer);
  return turns ? files.ending_with(turns->end_of_turn) : files;
}

/// A run never draws an id that its tokenizer lacks.
void suppress_unknown_ids(data::TokenizerFiles& files, int64_t known, int64_t all) {
  if (known >= all) return;
  if (!files.contains(kHfGenerationConfig)) {
    // That file then takes the place of config.json's ids.
    const Json config = data::parse_file(files, kHfConfig, "");
    for (const char* key : nn::detail::kHfTokenIds)
      if (config.has(key)) set_key(files, kHfGenerationConfig, key, config[key]);
  }
  std::set<int64_t> ids;
  if (const Json old = data::parse_file(files, kHfGenerationConfig, ""); old.has("suppress_tokens"))
    for (const Json& id : old["suppress_tokens"].elements()) ids.insert(id.as<int64_t>());
  for (int64_t id = known; id < all; ++id) ids.insert(id);
  set_key(files, kHfGenerationConfig, "suppress_tokens", std::vector(ids.begin(), ids.end()));
}

/// The length past which transformers warns, and to which it truncates.
void write_longest_text(data::TokenizerFiles& files, const ModelSource& source, int64_t seq_len) {
  const Json config = data::parse_file(files, data::kTokenizerConfig, "");
  const std::optional<int64_t> known = source.record.known_positions;
  if (known || config.get<double>("model_max_length", 1e30) < double(seq_len))
    set_key(files, data::kTokenizerConfig, "model_max_length", known.value_or(seq_len));
}

/// For these model types, transformers 5 builds the family's tokenizer whatever the files say.
void warn_of_replaced_tokenizer(const ModelSource& source, const data::TokenizerFiles& files) {
  const Json config =
      nn::detail::require_hf_mapping(source.spec, "export").write_config(source.spec.config());
  static const std::map<std::string, std::string_view> imposed = {{"qwen2", data::kQwen2Words},
                                                                  {"qwen3_5", data::kQwen35Words},
                                                                  {"qwen3_5_moe", data::kQwen35Words},
                                                                  {"qwen3_5_moe_text", data::kQwen35Words}};
  const auto type = config.get<std::string>("model_type", "");
  if (!imposed.contains(type)) return;
  const Json root = data::parse_file(files, data::kTokenizerJson, "");
  const std::vector<Json> steps = data::pre_tokenizer_steps(root);
  if (steps.size() == 2 && data::is_step(steps[0], "Split") && !data::normalizer_steps(root).empty() &&
      steps[0]["pattern"].get<std::string>("Regex", "") == imposed.at(type)) {
    return;
  }
  logging::warning(
      "transformers 5 gives a {} model Qwen's way to split text, which is not this tokenizer's; load it "
      "with PreTrainedTokenizerFast, and not with AutoTokenizer",
      type);
}

/// Writes `model`, which `source` built.
void export_model(const nn::LanguageModel& model, const ModelSource& source, const TokenizerSource& tokenizer,
                  const std::filesystem::path& folder, nn::ExportOptions options) {
  data::TokenizerFiles& files = options.files;
  const std::optional<int64_t> seq_len = source.record.seq_len, known = source.record.known_positions;
  if (tokenizer.has_files()) {
    files = files_to_share(tokenizer);
    // Token files may have come from a tokenizer that the run was never told of.
    if (!tokenizer.tokenizer.is_bytes())
      suppress_unknown_ids(files, tokenizer.tokenizer.vocab_size(), model.vocab_size());
    if (seq_len) write_longest_text(files, source, *seq_len);
    warn_of_replaced_tokenizer(source, files);
  }
  for (const auto& [name, text] : processor_files(options.other_parts)) files[name] = text;
  set_key(files, kHfConfig, kHfRunKey,
          seq_len ? Json::object({{"seq_len", *seq_len}, {"known_positions", known ? Json(*known) : Json()}})
                  : Json());
  nn::export_hf_model(model, source.spec, folder, options);
}

/// An adapter's files have no place for a model's config.
void require_config_of_base(const ModelSource& source) {
  if (!source.checkpoint || !source.checkpoint->manifest.job.contains("set")) return;
  const std::filesystem::path folder = base_of(source).folder;
  if (folder.empty()) return;
  const nn::ModelSpec base =
      ModelSource::open_folder(folder).spec.with("vocab_size", source.spec.vocab_size());
  for (const auto& [key, value] : source.spec.config().members()) {
    WG_REQUIRE(key == "context_length" ||
                   value.dump() == (base.config().has(key) ? base.config()[key] : Json()).dump(),
               "--adapter-only: the run changed its base's {} with --set, which an adapter cannot say; leave "
               "the flag out, for a merged model",
               key);
  }
}

void require_exportable(const ModelSource& source, const std::filesystem::path& out, bool adapter_only) {
  std::error_code ignored;
  WG_REQUIRE(
      !source.lora || !equivalent(source.record.lora ? base_of(source).folder : source.folder, out, ignored),
      "--out {} is the adapter's base, which it cannot do without; export to another folder", out.string());
  WG_REQUIRE(!equivalent(adapter_only ? source.adapter_folder : source.folder, out, ignored),
             "--out {} is what is being exported; export to another folder", out.string());
  WG_REQUIRE(!hub_name(out), "--out {} is a download in the hub's cache; export to another folder",
             out.string());
  nn::detail::require_export_folder(out);
  if (adapter_only) {
    WG_REQUIRE(source.lora, "--adapter-only: {} is not a LoRA run; leave the flag out",
               source.folder.string());
    return require_config_of_base(source);
  }
  nn::detail::require_hf_mapping(source.spec, "export " + source.folder.string());
  // transformers would load the adapter in place of the model.
  WG_REQUIRE(!path_exists(out / nn::kPeftConfig), "--out {} holds an adapter; export to another folder",
             out.string());
}

}  // namespace

std::optional<int64_t> Job::export_to(const std::filesystem::path& folder, const ExportChoice& choice) const {
  WG_REQUIRE(!is_run_folder(folder), "--out {} is a run; export to another folder", folder.string());
  const ModelSource source = open_trained_model(*this);
  require_exportable(source, folder, choice.adapter_only);
  const std::string origin = origin_of(source);
  const std::optional<std::string> earlier =
      nn::detail::export_origin(folder / (choice.adapter_only ? nn::kPeftWeights : nn::detail::kHfWeights));
  if (earlier && !choice.overwrite) require_replaceable(folder, *earlier, source, origin);
  const bool overwrite = choice.overwrite || earlier.has_value();
  TokenizerSource files = trained_tokenizer(*this, source);
  lacks_tokenizer(source, files) ? void(files = {}) : warn_of_wrong_tokenizer(source, files);
  files = ending_turns(files, source);
  if (!files.has_files()) logging::warning("there are no tokenizer files to export; --tokenizer names some");
  // Each tensor is read as it is written, so the model is never whole in memory.
  const nn::LazyWeights lazy;
  // An adapter is merged in fp32, so that each weight is rounded once.
  const auto merged = choice.adapter_only
                          ? nullptr
                          : source.build_merged({.dtype = source.lora ? DType::fp32 : choice.dtype});
  // Exiting midway would strand a hidden file of the model's size, or mix the files of two exports.
  const StopSignals signals("\nfinishing the export first\n");
  if (merged) {
    export_model(*merged, source, files, folder,
                 {.dtype = choice.dtype,
                  .origin = origin,
                  .overwrite = overwrite,
                  .other_parts = other_parts_of(source)});
  } else {
    const LoraBase frozen = base_of(source);
    nn::write_peft_folder(source.lora.value(), source.spec, folder,
                          {.dtype = choice.dtype,
                           .base_name = peft_name(frozen),
                           .base = frozen.fingerprint,
                           .files = files_to_share(files),
                           .origin = origin,
                           .overwrite = overwrite});
  }
  return source.checkpoint ? std::optional(source.checkpoint->manifest.step) : std::nullopt;
}

}  // namespace wg::train
