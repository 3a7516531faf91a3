#include <set>

#include <widegrad/apps/jobs/export_model.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/apps/text/word_splitter.h>
#include <widegrad/core/log.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::train {
namespace {

using nn::detail::kHfConfig, nn::detail::kHfGenerationConfig, nn::detail::kHfRunKey;

void set_key(data::TokenizerFiles& files, const char* name, const char* key, const Json& value) {
  data::JsonFields fields = data::fields_of(data::parse_file(files, name, ""));
  fields[key] = value;
  fields.erase("_from_model_config");  // with this mark, transformers 4 may prefer the model's config
  files[name] = Json(fields).dump(2) + "\n";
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
  const std::optional<int64_t> known = source.known_positions();
  if (known || config.get<double>("model_max_length", 1e30) < double(seq_len))
    set_key(files, data::kTokenizerConfig, "model_max_length", known.value_or(seq_len));
}

/// For this model type, transformers 5 builds Qwen2's tokenizer whatever the files say.
void warn_of_replaced_tokenizer(const ModelSource& source, const data::TokenizerFiles& files) {
  const Json config =
      nn::detail::require_hf_mapping(source.spec, "export").write_config(source.spec.config());
  if (config.get<std::string>("model_type", "") != "qwen2") return;
  const Json root = data::parse_file(files, data::kTokenizerJson, "");
  const std::vector<Json> steps = data::pre_tokenizer_steps(root);
  if (steps.size() == 2 && data::is_step(steps[0], "Split") && !data::normalizer_steps(root).empty() &&
      steps[0]["pattern"].get<std::string>("Regex", "") == data::kQwen2Words) {
    return;
  }
  logging::warning(
      "transformers 5 gives a qwen2 model Qwen2's way to split text, which is not this tokenizer's; load it "
      "with PreTrainedTokenizerFast, and not with AutoTokenizer");
}

}  // namespace

void export_model(const nn::LanguageModel& model, const ModelSource& source, const TokenizerSource& tokenizer,
                  const std::filesystem::path& folder, nn::ExportOptions options) {
  options.source.clear();
  data::TokenizerFiles& files = options.files;
  const std::optional<int64_t> seq_len = source.trained_seq_len(), known = source.known_positions();
  if (tokenizer.has_files()) {
    files = tokenizer.files();
    // Token files may have come from a tokenizer that the run was never told of.
    if (!tokenizer.tokenizer.is_bytes())
      suppress_unknown_ids(files, tokenizer.tokenizer.vocab_size(), model.vocab_size());
    if (seq_len) write_longest_text(files, source, *seq_len);
    warn_of_replaced_tokenizer(source, files);
  }
  set_key(files, kHfConfig, kHfRunKey,
          seq_len ? Json::object({{"seq_len", *seq_len}, {"known_positions", known ? Json(*known) : Json()}})
                  : Json());
  nn::export_hf_model(model, source.spec, folder, options);
}

ExportedRun exported_run(const std::filesystem::path& folder) {
  if (folder.empty()) return {};
  const Json config = Json::read(folder / kHfConfig);
  if (!config.has(kHfRunKey)) return {};
  const auto length = [run = config[kHfRunKey]](const char* key) {
    return run.has(key) ? std::optional(run[key].as_integer(1, INT32_MAX)) : std::nullopt;
  };
  return {length("seq_len"), length("known_positions")};
}

}  // namespace wg::train
