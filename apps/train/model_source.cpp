#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/train/model_facts.h>
#include <widegrad/apps/train/model_source.h>
#include <widegrad/apps/train/run_folder.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/hugging_face.h>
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
  for (const auto& [name, variable] : parameters) {
    variable.value().copy_from(kernels::cast(state.weight(name), variable.dtype()));
  }
}

}  // namespace

ModelSource ModelSource::open(const std::string& name) {
  const fs::path path = name;
  const std::vector<std::string> presets = nn::ModelSpec::preset_names();
  if (std::ranges::count(presets, name) > 0) {
    if (!path_exists(path / "config.json")) return {nn::ModelSpec::preset(name)};
    logging::info("using the folder ./{0}, not the preset {0}", name);
  }
  WG_REQUIRE(path_exists(path), "--model {}: there is no such folder or preset. The presets are {}", name,
             fmt::to_string(fmt::join(presets, ", ")));
  return open_folder(path);
}

ModelSource ModelSource::open_folder(const fs::path& path) {
  if (!is_run_folder(path) && !is_checkpoint_folder(path)) {
    return {nn::read_hf_spec(path), nn::resolve_hf_folder(path)};
  }
  OpenCheckpoint checkpoint = read_run(path);
  return {detail::model_spec_of(checkpoint.manifest.model, checkpoint.folder / "manifest.json"), path,
          std::move(checkpoint)};
}

ModelSource ModelSource::open_trained(const fs::path& path) {
  WG_REQUIRE(path_exists(path), "{}: there is no such folder; give a run, or a downloaded Hugging Face model",
             path.string());
  ModelSource source = open_folder(path);
  WG_REQUIRE(source.has_weights(), "{} has no weights: it lacks model.safetensors", path.string());
  return source;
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
  }
}

bool ModelSource::has_weights() const { return checkpoint || (!is_preset() && nn::has_hf_weights(folder)); }

bool ModelSource::trained_from_scratch() const {
  if (!checkpoint) return false;
  const Facts& facts = checkpoint->manifest.model;
  return facts.contains(kInitialWeightsFact) && facts.at(kInitialWeightsFact) == kRandomWeights;
}

std::optional<int64_t> ModelSource::trained_seq_len() const {
  if (!checkpoint || !checkpoint->manifest.settings.contains("seq-len")) return {};
  return Json::parse(checkpoint->manifest.settings.at("seq-len"), "seq-len")
      .as_integer(1, spec.context_length());
}

std::string ModelSource::trained_tokenizer() const {
  if (!checkpoint || !checkpoint->manifest.model.contains("tokenizer")) return "";
  const std::string& fingerprint = checkpoint->manifest.model.at("tokenizer");
  return fingerprint == data::Tokenizer().fingerprint() ? "" : fingerprint;
}

TokenizerSource ModelSource::tokenizer(const std::optional<fs::path>& choice) const {
  if (choice) return TokenizerSource::open(*choice);
  if (!checkpoint) {
    // A tokenizer in a form that cannot be read is refused, because bytes in its place would be wrong.
    for (const char* name : {"tokenizer.json", "tokenizer.model", "vocab.json"}) {
      if (!is_preset() && path_exists(folder / name)) return TokenizerSource::open(folder);
    }
    return {};
  }
  const fs::path saved = run_folder_of(folder) / "tokenizer";
  if (trained_tokenizer().empty()) return {{}, path_exists(saved) ? saved : fs::path()};
  WG_REQUIRE(path_exists(saved), "{} is missing; pass the run's tokenizer with --tokenizer", saved.string());
  TokenizerSource source = TokenizerSource::open(saved);
  WG_REQUIRE(source.tokenizer.fingerprint() == trained_tokenizer(),
             "{} is not the tokenizer that the run was trained with; pass that one with --tokenizer",
             saved.string());
  return source;
}

std::unique_ptr<nn::LanguageModel> ModelSource::build(nn::ModelOptions options) const {
  options.initialize = !has_weights();
  std::unique_ptr<nn::LanguageModel> model = spec.build(options);
  if (checkpoint) {
    load_run_weights(*model, *checkpoint);
  } else if (!options.initialize) {
    nn::load_hf_weights(*model, spec, folder);
  }
  return model;
}

std::unique_ptr<nn::LanguageModel> load_model(const fs::path& folder, const nn::ModelOptions& options) {
  return ModelSource::open_trained(folder).build(options);
}

}  // namespace wg::train
