#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/jobs/lora_base.h>
#include <widegrad/apps/jobs/model_source.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/peft.h>
#include <widegrad/nn/vocabulary.h>
#include <widegrad/optim/saved_state.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

void load_run_weights(nn::Module& model, const OpenCheckpoint& checkpoint) {
  const optim::SavedState& state = checkpoint.state;
  const std::vector<NamedParameter> parameters = model.parameters();
  const auto same = [](const NamedParameter& ours, const dist::ParameterSpec& saved) {
    return ours.name == saved.name && ours.variable.shape() == saved.shape;
  };
  WG_REQUIRE(std::ranges::equal(parameters, state.header().parameters, same),
             "{} holds layers that another program defined; load it there, with optim::load_weights()",
             checkpoint.folder.string());
  load_buffers(model, checkpoint);
  const auto files = std::make_shared<const optim::SavedState>(state);
  for (const NamedParameter& each : parameters) {
    kernels::assign(each.variable.value(), [files, name = each.name](const Tensor& out, int64_t first) {
      out.copy_from(kernels::cast(files->weight(name, first, out.numel()), out.dtype()));
    });
  }
}

nn::Adapter saved_adapter(const nn::LoraConfig& config, const OpenCheckpoint& checkpoint) {
  nn::Adapter adapter{.config = config, .buffers = checkpoint.buffers.read()};
  for (const dist::ParameterSpec& saved : checkpoint.state.header().parameters)
    adapter.weights[saved.name] = checkpoint.state.weight(saved.name);
  return adapter;
}

/// Loads the weights that `stored` has in its own files into a model that may have more tokens.
void load_stored_weights(nn::LanguageModel& model, const ModelSource& stored) {
  const nn::ModelSpec spec =
      stored.stored_vocab_size > 0 ? stored.spec.with("vocab_size", stored.stored_vocab_size) : stored.spec;
  const auto load = [&](nn::LanguageModel& into) {
    stored.checkpoint ? load_run_weights(into, *stored.checkpoint)
                      : nn::load_hf_weights(into, spec, stored.folder);
  };
  spec.vocab_size() < model.vocab_size() ? nn::load_with_new_tokens(model, spec, load) : load(model);
}

/// An adapter's folder has no config.json, and may lack generation settings. The model's then name the ends.
TokenizerSource adapter_tokenizer(const ModelSource& source) {
  const fs::path own = source.checkpoint ? run_folder_of(source.folder) / "tokenizer" : source.folder;
  data::TokenizerFiles files;
  for (const std::string_view name : nn::detail::kHfCompanions) {
    fs::path file = source.adapter_folder / name;
    const bool shared = name == nn::detail::kHfConfig || name == nn::detail::kHfGenerationConfig;
    if (shared && !own.empty() && !path_exists(file)) file = own / name;
    if (!path_exists(file)) continue;
    files.emplace(name,
                  name.ends_with(".json") ? read_text(file, kMaxJsonBytes) : read_file(file, kMaxJsonBytes));
  }
  return {data::Tokenizer::parse(files, source.adapter_folder), source.adapter_folder, files};
}

/// What an export remembers of its run, in config.json.
RunRecord exported_record(const fs::path& folder, const nn::ModelSpec& spec) {
  const Json config = Json::read(folder / nn::detail::kHfConfig);
  if (!config.has(nn::detail::kHfRunKey)) return {};
  const auto length = [run = config[nn::detail::kHfRunKey]](const char* key) {
    return run.has(key) ? std::optional(run[key].as_integer(1, INT32_MAX)) : std::nullopt;
  };
  RunRecord record{.seq_len = length("seq_len"), .known_positions = length("known_positions")};
  if (record.seq_len) record.seq_len = std::min(*record.seq_len, spec.context_length());
  return record;
}

/// The model without its adapter.
std::unique_ptr<nn::LanguageModel> build_base(const ModelSource& source, nn::ModelOptions options) {
  options.initialize = !source.has_weights();
  std::optional<RandomScope> same_draws;
  std::optional<ModelSource> base;
  if (source.record.lora) {
    if (const std::optional<uint64_t> seed = source.record.lora->base.seed()) {
      same_draws.emplace(RandomState{.seed = *seed});
      options.initialize = true;
    } else {
      base = open_base(source);
    }
  }
  std::unique_ptr<nn::LanguageModel> model = source.spec.build(options);
  if (!options.initialize) load_stored_weights(*model, base ? *base : source);
  if (source.record.lora) load_buffers(*model, source.checkpoint.value());
  return model;
}

/// transformers takes a folder with a model and an adapter for the two together.
ModelSource open_with_adapter(const fs::path& path) {
  ModelSource source = ModelSource::open_folder(path);
  if (source.checkpoint || !path_exists(source.folder / nn::kPeftConfig)) return source;
  WG_REQUIRE(source.has_weights(),
             "{0} holds a LoRA adapter and no weights; name its base as the model, and pass --adapter {0}",
             path.string());
  source.use_adapter(source.folder);
  return source;
}

}  // namespace

ModelSource ModelSource::open(const std::string& name) {
  const fs::path path = find_in_hub_cache(name);
  const std::vector<std::string> presets = nn::ModelSpec::preset_names();
  if (std::ranges::count(presets, name) > 0) {
    if (!path_exists(path / "config.json")) return {nn::ModelSpec::preset(name)};
    logging::info("using the folder ./{0}, not the preset {0}", name);
  }
  WG_REQUIRE(path_exists(path), "--model {}: there is no such folder or preset. The presets are {}", name,
             fmt::to_string(fmt::join(presets, ", ")));
  return open_with_adapter(path);
}

ModelSource ModelSource::open_folder(const fs::path& path) {
  if (!is_run_folder(path) && !is_checkpoint_folder(path)) {
    WG_REQUIRE(!path_exists(path / nn::kPeftConfig) || path_exists(path / "config.json"),
               "{0} holds only a LoRA adapter; name its base as the model, and pass --adapter {0}",
               path.string());
    ModelSource source{nn::read_hf_spec(path), nn::resolve_hf_folder(path)};
    source.record = exported_record(source.folder, source.spec);
    return source;
  }
  OpenCheckpoint checkpoint = read_run(path);
  ModelSource source{.spec = require_spec(checkpoint.manifest.model, checkpoint.folder / "manifest.json"),
                     .folder = path,
                     .record = record_of(checkpoint)};
  if (source.record.lora) source.lora = saved_adapter(source.record.lora->config, checkpoint);
  source.checkpoint = std::move(checkpoint);
  if (!tokenizer_damage(run_folder_of(path)).empty())
    logging::warning("the tokenizer of {} is damaged", path.string());
  return source;
}

ModelSource ModelSource::open_trained(const fs::path& name) {
  const fs::path path = find_in_hub_cache(name);
  WG_REQUIRE(path_exists(path), "{}: there is no such folder; give a run, or a downloaded Hugging Face model",
             path.string());
  ModelSource source = open_with_adapter(path);
  source.require_weights();
  return source;
}

void ModelSource::require_weights() const {
  const std::optional<std::string> name = hub_name(folder);
  WG_REQUIRE(has_weights(), "{} has no weights: it lacks model.safetensors{}", folder.string(),
             name ? "; get them with: hf download " + *name : "");
}

void ModelSource::agree_on_checkpoint(dist::Communicator& communicator) {
  constexpr int kAttempts = 20;
  for (int attempt = 1;; ++attempt) {
    const std::vector<std::string> steps = communicator.all_gather_text(
        std::to_string(checkpoint ? checkpoint->manifest.step : 0), "checkpoint");
    if (std::ranges::count(steps, steps[0]) == std::ssize(steps)) return;
    WG_REQUIRE(attempt < kAttempts,
               "the ranks keep finding different checkpoints in {}; name the folder of one", folder.string());
    checkpoint = read_run(folder);
    if (lora && record.lora) lora = saved_adapter(lora->config, *checkpoint);
  }
}

void ModelSource::use_adapter(const fs::path& name) {
  const fs::path path = find_in_hub_cache(name);
  std::error_code ignored;
  if (fs::equivalent(path, adapter_folder, ignored)) return;
  WG_REQUIRE(!lora, "{} has a LoRA adapter of its own; leave --adapter out, or name its base as the model",
             folder.string());
  WG_REQUIRE(!is_run_folder(path) && !is_checkpoint_folder(path),
             "--adapter {} is a run; give a LoRA run as the model, and it finds its base", path.string());
  nn::PeftFolder read = nn::read_peft_folder(path, spec);
  if (!read.base.empty() && has_weights() && read.base != base_of(*this).fingerprint) {
    logging::warning(
        "the adapter {} was trained on other weights than this model's, unless one is the other's export",
        path.string());
  }
  grow_vocabulary(read.vocab_size);
  lora = std::move(read.adapter);
  adapter_folder = nn::resolve_hf_folder(path);
}

void ModelSource::grow_vocabulary(int64_t size) {
  if (size <= spec.vocab_size()) return;
  WG_REQUIRE(!record.lora || !record.lora->base.seed(),
             "cannot add tokens to {}, whose base is random; merge it with `widegrad export` first",
             folder.string());
  if (stored_vocab_size == 0) stored_vocab_size = spec.vocab_size();
  spec = spec.with("vocab_size", size);
}

void ModelSource::train_token_tables() {
  if (!lora) return;
  std::vector<std::string>& trained = lora->config.trained;
  for (std::string& name : nn::token_tables(spec)) {
    WG_REQUIRE(!lora->config.rows.contains(name),
               "--lora-embeddings: the adapter trains single rows of those tables; merge it with `widegrad "
               "export` first");
    if (std::ranges::count(trained, name) == 0) trained.push_back(std::move(name));
  }
}

void ModelSource::train_token_rows(const std::vector<int32_t>& ids) {
  if (!lora || ids.empty()) return;
  // A program's own model may read its tables past their layers.
  if (!nn::is_built_in(spec.architecture())) return train_token_tables();
  for (const std::string& name : nn::token_tables(spec)) {
    if (std::ranges::count(lora->config.trained, name) > 0) continue;
    std::vector<int32_t>& rows = lora->config.rows[name];
    std::ranges::copy_if(ids, std::back_inserter(rows),
                         [&](int32_t id) { return std::ranges::count(rows, id) == 0; });
  }
}

bool ModelSource::has_weights() const { return checkpoint || (!is_preset() && nn::has_hf_weights(folder)); }

TokenizerSource ModelSource::tokenizer(const std::optional<fs::path>& choice) const {
  const std::string damage = checkpoint ? tokenizer_damage(run_folder_of(folder)) : "";
  WG_REQUIRE(damage.empty() || choice, "{}", damage);
  if (choice) return TokenizerSource::open(find_in_hub_cache(*choice));
  if (!adapter_folder.empty() && path_exists(adapter_folder / "tokenizer.json"))
    return adapter_tokenizer(*this);
  if (!checkpoint) {
    // A tokenizer in a form that cannot be read is refused, because bytes in its place would be wrong.
    for (const char* name : {"tokenizer.json", "tokenizer.model", "vocab.json"}) {
      if (!is_preset() && path_exists(folder / name)) return TokenizerSource::open(folder);
    }
    return {};
  }
  const fs::path saved = run_folder_of(folder) / "tokenizer";
  if (record.tokenizer.empty()) return {{}, path_exists(saved) ? saved : fs::path()};
  WG_REQUIRE(path_exists(saved), "{} is missing; pass the run's tokenizer with --tokenizer", saved.string());
  TokenizerSource source = TokenizerSource::open(saved);
  WG_REQUIRE(source.tokenizer.fingerprint() == record.tokenizer || record.first_rules,
             "{} is not the tokenizer that the run was trained with; pass that one with --tokenizer",
             saved.string());
  return source;
}

std::unique_ptr<nn::LanguageModel> ModelSource::build(nn::ModelOptions options) const {
  std::unique_ptr<nn::LanguageModel> model = build_base(*this, std::move(options));
  if (!lora) return model;
  nn::add_lora(*model, lora->config, nn::peft_sites(spec));
  nn::load_adapter(*model, *lora);
  return model;
}

std::unique_ptr<nn::LanguageModel> ModelSource::build_merged(nn::ModelOptions options) const {
  std::unique_ptr<nn::LanguageModel> model = build_base(*this, std::move(options));
  if (lora) nn::merge_adapter(*model, *lora, nn::peft_sites(spec));
  return model;
}

std::unique_ptr<nn::LanguageModel> load_model(const fs::path& folder, const nn::ModelOptions& options) {
  std::unique_ptr<nn::LanguageModel> model = ModelSource::open_trained(folder).build(options);
  model->eval();
  return model;
}

}  // namespace wg::train
