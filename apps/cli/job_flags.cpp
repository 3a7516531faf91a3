#include <charconv>
#include <csignal>
#include <map>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/launch.h>
#include <widegrad/nn/lora.h>

namespace wg::cli {

void JobFlags::add_model(bool required) {
  flags_
      .add_converted(
          "--model PRESET|DIR", required ? "" : std::get<std::string>(*job.model),
          fmt::format("{}, with random weights; a Hugging Face folder, or ORG/NAME in its cache; or a run",
                      fmt::join(nn::ModelSpec::preset_names(), ", ")),
          {}, [this](const std::string& name) { job.model = name; })
      ->required(required);
  add_set();
}

void JobFlags::add_set() {
  const auto take = [this](const std::vector<std::string>& words) {
    for (const std::string& word : words) {
      const size_t equals = word.find('=');
      WG_REQUIRE(equals != std::string::npos, "--set {}: write KEY=VALUE, such as layers=6", excerpt(word));
      const std::string value = word.substr(equals + 1);
      const bool is_word = !value.empty() && std::isalpha(static_cast<unsigned char>(value[0])) != 0 &&
                           value != "true" && value != "false" && value != "null";
      job.set.emplace_back(word.substr(0, equals),
                           is_word ? Json(value) : Json::parse(value, "--set " + excerpt(word)));
    }
  };
  flags_.add_converted("--set KEY=VALUE...", std::vector<std::string>(),
                       "Other values for keys of the model's config, such as layers=6", {}, take);
}

void JobFlags::add_trained_model() {
  flags_
      .add_converted("--model DIR|RUN", std::filesystem::path(),
                     "A Hugging Face folder, ORG/NAME in its cache, or a run", {},
                     [this](const std::filesystem::path& path) { job.model = path.string(); })
      ->required();
  add_best();
  add_adapter();
}

void JobFlags::add_best() {
  flags_.add("--best", job.best, "Take the run's checkpoint with the lowest val_loss, and not its newest");
}

void JobFlags::add_adapter() {
  flags_.add("--adapter DIR", job.adapter, "A PEFT LoRA adapter for the model");
  flags_.add("--base DIR", job.base, "Where the base of a LoRA run is now, if it has moved");
}

void JobFlags::add_lora() {
  train::LoraChoice& lora = job.lora;
  flags_.add("--lora-rank N", lora.rank, "Freeze the model, and train a LoRA adapter of this rank",
             between(1, nn::LoraConfig::kMaxRank));
  flags_.add("--lora-alpha X", lora.alpha, "The adapter's scale times its rank (default: twice the rank)",
             between(1e-6, 1e9));
  flags_.add("--lora-dropout X", lora.dropout, "On the adapter's inputs (default: 0)", between(0, 1));
  flags_.add("--lora-targets NAME...", lora.targets,
             "PEFT's names, such as q_proj (default: all projections)");
  flags_.add("--lora-embeddings", lora.embeddings,
             "With LoRA, train the token embedding and the head in full");
  add_adapter();
}

void JobFlags::add_tokenizer() {
  flags_.add("--tokenizer DIR", job.tokenizer,
             "A folder with tokenizer.json (default: the model's, else bytes)");
}

void JobFlags::add_chat_format() {
  flags_.add("--chat-format NAME|FILE", job.chat_format,
             "`model` for its own template (the default), a built-in format, or a .jinja or JSON file. If "
             "given, it also makes a chat of a prompt and its answer");
}

void JobFlags::add_reading() {
  data::ReadOptions& reading = job.reading;
  flags_.add("--format NAME", reading.format, "The data's format, where a file's name does not say",
             one_of({"text", "jsonl", "json", "csv", "parquet"}));
  flags_.add("--text-field NAME", reading.text_field, "The key or column that holds a record's text");
  flags_.add("--prompt-field NAME", reading.prompt_field, "The one that holds its prompt");
  flags_.add("--completion-field NAME", reading.completion_field, "The one that holds its completion");
  flags_.add("--messages-field NAME", reading.messages_field, "The one that holds its conversation");
  add_chat_format();
  flags_.add("--ignore-keys NAME...", reading.ignored_keys, "Keys of records and messages to leave out");
  flags_.add("--skip-bad-records", reading.skip_bad_records,
             "Go on past records that cannot be used, and say how many and where");
}

void JobFlags::add_packing() {
  add_reading();
  flags_.add_converted(
      "--packing NAME", std::string(),
      "Whole records in each row, or one stream cut into windows (default: records for prompts and chats)",
      one_of({"records", "stream"}), [this](const std::string& name) {
        job.packing = name == "records" ? data::Packing::records : data::Packing::stream;
      });
}

void JobFlags::add_data(bool required) {
  flags_.add("--data PATH...", job.data, "Text, records, token files, or folders of them")
      ->required(required);
  flags_.add("--mix W...", job.mix,
             "One weight per --data path: its share of the examples (default: by size)");
  add_packing();
}

void JobFlags::add_objective() {
  flags_.add_converted("--objective NAME", std::string(),
                       "lm or dpo (default: lm, and dpo for records with chosen and rejected)",
                       one_of({"lm", "dpo"}), [this](const std::string& name) {
                         job.objective_kind =
                             name == "dpo" ? train::ObjectiveKind::dpo : train::ObjectiveKind::lm;
                       });
  flags_.add("--dpo-beta X", job.dpo_beta, "How closely DPO keeps to its reference (default: 0.1)",
             between(0, 1e6));
}

void JobFlags::add_seq_len(const std::string& help) {
  flags_.add("--seq-len T", job.seq_len, help, between(1, nn::GptConfig::kMaxContextLength));
}

void JobFlags::add_recipe() {
  std::vector<std::string_view> names;
  for (const optim::NamedRecipe& preset : optim::recipe_presets()) names.push_back(preset.name);
  const std::vector<std::string> floats = {"fp32", "bf16", "fp16"};
  flags_.add("--precision NAME", precision_,
             fmt::format("The recipe: {} (default: {})", fmt::join(names, ", "), optim::Recipe()));
  flags_.add("--param-dtype DTYPE", params_, "Changes the recipe's weights", one_of(floats));
  flags_.add("--grad-dtype DTYPE", grads_, "Changes its gradients", one_of(floats));
  flags_.add("--master KIND", master_, "Changes its master weights",
             one_of({"none", "fp32", "split", "kahan", "byte"}));
  flags_.add("--rounding KIND", rounding_, "Changes its rounding", one_of({"nearest", "stochastic"}));
  flags_.add("--moment-dtype DTYPE", moments_, "Changes its optimizer moments",
             one_of({"fp32", "bf16", "fp16", "int8"}));
  flags_.add("--loss-scaling KIND", loss_scaling_, "Changes its loss scaling", one_of({"none", "dynamic"}));
  flags_.add("--products KIND", products_, "Changes what its projections multiply in",
             one_of({"params", "fp8"}));
  flags_.add("--residual-dtype DTYPE", residual_,
             "Changes its residual stream, to fp32 or to the weights' dtype",
             one_of({"fp32", "params", "bf16", "fp16"}));
  add_groups();
}

void JobFlags::add_groups() {
  flags_.add_converted("--group SPEC...", std::vector<std::string>(),
                       "PATTERN:SETTING,... for the parameters whose names match, such as "
                       "'blocks.0.*:frozen'. The other settings are "
                       "lr-scale, weight-decay, optimizer, grad-dtype and param-dtype, each =VALUE",
                       {}, [this](const std::vector<std::string>& texts) {
                         for (const std::string& text : texts) job.groups.push_back(train::parse_group(text));
                       });
}

void JobFlags::add_weights_precision(const std::string& otherwise) {
  flags_.add("--precision NAME", precision_, "A recipe, for its weights' dtype (default: " + otherwise + ")");
}

void JobFlags::add_optimizer() {
  using enum train::OptimizerKind;
  flags_.add_converted("--optimizer NAME", std::string("adamw"),
                       "The update rule; muon is for the blocks' matrices, with adamw for the rest",
                       one_of({"adamw", "sgd", "muon"}), [this](const std::string& name) {
                         job.optimizer = name == "sgd" ? sgd : name == "muon" ? muon : adamw;
                       });
}

void JobFlags::add_memory() {
  flags_.add("--zero N", job.zero, "Shard the optimizer's state (1), gradients too (2), or weights too (3)",
             between(1, 3));
  flags_.add("--offload", job.offload, "Keep what --zero shards in pinned host memory");
  const auto set_level = [this](const std::string& word) {
    bool blocks = word == "blocks";
    if (word != "activations" && !blocks && !CLI::detail::lexical_cast(word, blocks)) {
      throw CLI::ValidationError(
          "--recompute", fmt::format("must be blocks, activations, true or false, got '{}'.{}", excerpt(word),
                                     suggestion(word, {"blocks", "activations"})));
    }
    using train::Recompute;
    job.recompute = word == "activations" ? Recompute::activations
                    : blocks              ? Recompute::blocks
                                          : Recompute::none;
  };
  flags_.add_switch("--recompute [LEVEL]", "blocks",
                    "Save memory by running things again in the backward pass: whole blocks (blocks, the "
                    "default level), or only norms and activations (activations), which takes far less time",
                    set_level);
}

void JobFlags::add_device() {
  flags_.add("--device NAME", job.machine.device,
             "auto, cpu, cuda or cuda:N; auto takes a GPU if there is one");
  flags_.add("--threads N", job.machine.threads, "CPU threads per process (default: its share of the cores)",
             between(1, train::Machine::kMaxThreads));
}

void JobFlags::add_ranks() {
  add_device();
  flags_.add("--ranks N", job.machine.ranks,
             "Start this many processes here, one per GPU (default: 1, or the launcher's)", at_least(1));
  flags_.add("--share-gpu", job.machine.share_gpu, kShareGpuHelp);
}

void JobFlags::add_generation(nn::GenerateOptions& options) {
  generation_ = &options;
  nn::Sampling& sampling = options.sampling;
  flags_.add("--tokens N", options.max_tokens, "The most tokens to add", at_least(0));
  flags_.add("--temperature X", sampling.temperature, "0 always takes the likeliest token", at_least(0));
  flags_.add("--top-k N", sampling.top_k, "Draw among this many likeliest tokens; 0 for all", at_least(0));
  flags_.add("--top-p X", sampling.top_p, "Draw among the likeliest that reach this probability",
             between(0, 1));
  flags_.add("--seed N", options.seed, "For the draws");
  add_weights_precision("fp32");
  flags_.add("--no-cache", no_cache_, "Run the whole text for each token, to check a model's KV cache");
}

std::optional<optim::Recipe> JobFlags::recipe() const {
  std::string text;
  const std::pair<const char*, const std::string&> fields[] = {
      {"params", params_},     {"grads", grads_},      {"master", master_},
      {"rounding", rounding_}, {"moments", moments_},  {"loss-scaling", loss_scaling_},
      {"products", products_}, {"residual", residual_}};
  for (const auto& [field, value] : fields) {
    if (!value.empty()) text += fmt::format(",{}={}", field, value);
  }
  if (text.empty() && !precision_) return {};
  text.insert(0, precision_ ? *precision_ : to_string(job.recalled().precision.value_or(optim::Recipe())));
  try {
    return optim::parse_recipe(text);
  } catch (const InputError& error) {
    refuse("--precision {}: {}", text, error.what());
  }
}

void JobFlags::parse(const std::vector<std::string_view>& examples) {
  flags_.parse(examples);
  job.precision = recipe();
  if (generation_ != nullptr) generation_->use_cache = !no_cache_;
}

int64_t parse_memory(const std::string& text) {
  const std::map<std::string_view, double> units = {
      {"", 1},     {"B", 1},    {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40},
      {"kB", 1e3}, {"KB", 1e3}, {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12}};
  double number = 0;
  std::string_view rest(std::from_chars(text.data(), text.data() + text.size(), number).ptr);
  if (rest.starts_with(' ')) rest.remove_prefix(1);
  const double bytes = units.contains(rest) ? number * units.at(rest) : 0;
  WG_REQUIRE(bytes >= 1 && bytes < 0x1p62, "--memory {}: give a size such as 24GiB, 80GB or 512MiB",
             excerpt(text));
  return static_cast<int64_t>(bytes);
}

int supervise(const train::Machine& machine) {
  // The ranks answer these signals, and their exit status is this process's.
  for (const int signal : dist::stop_signals()) std::signal(signal, [](int) {});
  return machine.supervise();
}

}  // namespace wg::cli
