#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/apps/data/token_files.h>
#include <widegrad/apps/jobs/hub_cache.h>
#include <widegrad/apps/jobs/lora_choice.h>
#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/jobs/preferences.h>
#include <widegrad/apps/train/dpo.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::train {
namespace {

constexpr int64_t kDefaultSeqLen = 1024;

ModelSource open_choice(const ModelChoice& choice) {
  const auto* const name = std::get_if<std::string>(&choice);
  return name != nullptr ? ModelSource::open(*name) : ModelSource{std::get<nn::ModelSpec>(choice)};
}

/// Without weights to say otherwise, a size that is left out would be that of a model of billions.
void require_sizes(const ModelSource& model) {
  if (model.is_preset() || model.has_weights() || model.spec.architecture().name != "gpt") return;
  const Json config = Json::read(model.folder / "config.json");
  if (config.get<std::string>("model_type") == "gpt2") return;
  std::vector<std::string> missing = {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
                                      "num_attention_heads"};
  const size_t given = std::erase_if(missing, [&](const std::string& key) { return config.has(key); });
  WG_REQUIRE(
      given == 0 || missing.empty(),
      "{}: gives some sizes and not {}, for which transformers' defaults make a model of {} parameters; add "
      "them, or change a preset, as in --model llama-tiny --set layers=4 width=128",
      config.source(), fmt::to_string(fmt::join(missing, ", ")),
      format_count(model.spec.outline()->parameter_count()));
}

void apply_set(const Json::Members& changes, ModelSource& model) {
  if (changes.empty()) return;
  const auto shapes = [&] {
    Facts all;
    for (const auto& [name, variable] : model.spec.outline()->parameters())
      all[name] = fmt::to_string(variable.shape());
    return all;
  };
  const Facts stored = model.has_weights() ? shapes() : Facts();
  model.spec = model.spec.changed(changes, "--set");
  for (const auto& [key, value] : std::map<std::string, Json>(changes.rbegin(), changes.rend())) {
    const Json now = model.spec.config().has(key) ? model.spec.config()[key] : Json();
    // Zero stands for a size that follows from others.
    WG_REQUIRE(!value.is_number() || !now.is_number() || value.as<double>() <= 0 ||
                   float(value.as<double>()) == float(now.as<double>()),
               "--set: {} follows from other keys of this model, and is {}", key, now.dump());
  }
  WG_REQUIRE(stored.empty() || stored == shapes(), "--set: the weights of {} would no longer fit: {}",
             model.folder.string(), excerpt(data::difference(stored, shapes())));
}

/// Such a model is resized to fit the job. A program's own config is not.
bool names_preset(const OpenJob& open) {
  return open.model.is_preset() && std::holds_alternative<std::string>(*open.job.model);
}

void apply_base(const Job& job, ModelSource& source) {
  if (!job.base) return;
  WG_REQUIRE(source.record.lora && !source.record.lora->base.seed(),
             "--base is for a model that is a LoRA run on stored weights; leave it out");
  source.base_folder = *job.base;
}

/// Its ids have to mean what the model's do, or the objective would compare the wrong tokens.
void fit_companion(ModelSource& companion, const OpenJob& open) {
  const data::Tokenizer own = companion.tokenizer({}).tokenizer;
  const bool unknown = own.is_bytes() && companion.spec.vocab_size() > own.vocab_size();
  WG_REQUIRE(unknown || own.fingerprint() == open.tokenizer.tokenizer.fingerprint() ||
                 data::vocabulary_of(own, own.vocab_size()) ==
                     data::vocabulary_of(open.own_tokenizer.tokenizer, own.vocab_size()),
             "the companion {} has another tokenizer than the job; give the job that one as its `tokenizer`",
             companion.folder.string());
  if (!unknown) companion.grow_vocabulary(open.tokenizer.tokenizer.vocab_size());
}

/// By default the run's, or the context up to 1024. A preset's context grows to hold it, and any other model
/// with a shorter one is refused.
int64_t fit_seq_len(OpenJob& open, bool is_trained) {
  ModelSource& model = open.model;
  std::optional<int64_t> asked = open.job.seq_len;
  if (const auto& dataset = open.job.dataset; dataset && !is_trained) {
    const Shape shape = dataset->layout().input_shape;
    WG_REQUIRE(
        shape.rank() == 1 && asked.value_or(shape[0]) == shape[0],
        "the job's dataset has inputs of shape {}; they have to be rows of tokens, as long as any seq_len",
        shape);
    asked = shape[0];
  }
  open.fits_rows = !asked;
  if (!asked && (is_trained || model.checkpoint)) asked = model.record.seq_len;
  const int64_t context = model.spec.context_length();
  int64_t usual = std::min(context, kDefaultSeqLen);
  for (const ModelSource& companion : open.companions)
    usual = std::min(usual, companion.spec.context_length());
  // Another model than the run's is refused for that, and not for a length that the run remembers.
  if (asked && !names_preset(open) && open.facts.contains("seq-len") &&
      open.facts.at("seq-len") == fmt::to_string(*asked))
    asked = std::min(*asked, context);
  const int64_t seq_len = asked.value_or(usual);
  WG_REQUIRE(seq_len >= 1, "--seq-len must be at least 1, got {}", seq_len);
  WG_REQUIRE(seq_len <= context || names_preset(open),
             "--seq-len {} is longer than the context of {}; use {} or less", seq_len,
             model.is_preset() ? "the model" : model.folder.string(), context);
  if (seq_len > context) model.spec = model.spec.with("context_length", seq_len);
  return seq_len;
}

void fit_vocabulary(OpenJob& open) {
  const Job& job = open.job;
  nn::ModelSpec& spec = open.model.spec;
  WG_REQUIRE(!job.vocab_size || names_preset(open), "--vocab-size is for presets; {} has its own",
             open.model.is_preset() ? "the model" : open.model.folder.string());
  if (!names_preset(open)) return;
  const int64_t usual = (open.companions.empty() ? spec : open.companions[0].spec).vocab_size();
  const data::Tokenizer& tokenizer = open.tokenizer.tokenizer;
  spec = spec.with("vocab_size", job.vocab_size.value_or(
                                     tokenizer.is_bytes() ? usual : std::max(usual, tokenizer.vocab_size())));
}

/// False if there are files of records, and none begins with the keys that `options` name.
bool has_fields(const std::vector<data::DataFile>& files, const data::ReadOptions& options) {
  bool any_records = false;
  for (const data::DataFile& file : files) {
    if (file.holds_tokens() || file.format == data::FileFormat::text) continue;
    any_records = true;
    try {
      data::ByteStream stream(file);
      const std::optional<data::Record> first = data::read_records(file, stream, options)->next();
      if (!first || !first->fault.empty() || data::names_a_document(first->fields, options)) return true;
    } catch (const InputError& error) {
      logging::debug("{}", error.what());  // a table's header lacks them
    }
  }
  return !any_records;
}

/// What the first records say of the job: its objective, and whether the model has to learn to end a turn.
void fit_to_records(OpenJob& open) {
  Job& job = open.job;
  const data::RecordKinds kinds = data::look_at_records(job.data, job.reading);
  // A run that goes on keeps its objective.
  choose_objective(open, kinds.preferences && open.facts.empty());
  if (job.reading.chat && (kinds.chats || job.reading.prefers_chats))
    open.end_of_turn = stop_at_end_of_turn(open.tokenizer, *job.reading.chat);
}

/// Only training has a run to go on with.
RecalledJob recall_for(Job job, OpenJob::Purpose purpose) {
  const std::filesystem::path out =
      purpose == OpenJob::Purpose::evaluate ? std::exchange(job.out, {}) : job.out;
  const std::optional<int> ranks = job.machine.ranks;
  RecalledJob recalled(std::move(job));
  recalled.job.out = out;
  // A program that has not started the run's ranks goes on alone.
  if (purpose == OpenJob::Purpose::train) recalled.job.machine.ranks = ranks;
  return recalled;
}

}  // namespace

OpenJob::OpenJob(Job asked, Purpose purpose) : RecalledJob(recall_for(std::move(asked), purpose)) {
  const bool is_trained = purpose == Purpose::evaluate;
  WG_REQUIRE(job.objective || job.companions.empty(), "the job has companions, and no objective to run them");
  WG_REQUIRE(job.micro_batch.value_or(1) >= 1, "--micro-batch must be at least 1, got {}",
             job.micro_batch.value_or(1));
  model = is_trained ? open_trained_model(job) : open_choice(*job.model);
  if (branches) origin = is_own_model ? model : ModelSource::open_folder(job.from);
  // A download of a config alone would pass for a model to train from scratch.
  if (purpose == Purpose::train && hub_name(model.folder) && facts.empty()) model.require_weights();
  if (!is_trained) require_sizes(model);
  if (!is_trained || job.out.empty()) apply_set(job.set, model);
  if (!is_trained) {
    apply_base(job, model);
    if (job.adapter) model.use_adapter(*job.adapter);
    apply_lora(job.lora, model);
  }
  for (const ModelChoice& choice : job.companions) companions.push_back(open_choice(choice));

  if (purpose != Purpose::plan || job.tokenizer || !job.chat_format.empty()) {
    own_tokenizer = is_trained ? trained_tokenizer(job, model) : model.tokenizer(job.tokenizer);
    if (!job.tokenizer && !own_tokenizer.has_files() && !model.has_weights() && !companions.empty())
      own_tokenizer = companions[0].tokenizer({});
    tokenizer = own_tokenizer;
    job.reading = reading_of(job, tokenizer, model);
    for (ModelSource& companion : companions) fit_companion(companion, *this);
  }
  seq_len = fit_seq_len(*this, is_trained);
  if (is_trained) return;
  fit_vocabulary(*this);
  fit_to_records(*this);
  if (is_dpo()) open_reference(*this, purpose);
}

std::vector<data::DataFile> OpenJob::read_as_trained(const Paths& paths, bool verbose) {
  const Job asked = job;
  if (model.checkpoint) recall_reading(job, model.checkpoint->manifest.job);
  std::vector<data::DataFile> files = data::find_data_files(paths, {}, job.reading, data::Split::validation);
  if (!std::ranges::all_of(files, &data::DataFile::holds_tokens)) require_tokenizer(model, own_tokenizer);
  job.objective_kind = asked.objective_kind;
  if (std::ranges::any_of(files, &data::DataFile::holds_tokens)) job.packing = asked.packing;
  if (!data::has_field_flags(asked.reading) && data::has_field_flags(job.reading) &&
      !has_fields(files, job.reading)) {
    if (verbose) logging::info("these records lack the run's fields, so they are read by their own");
    job.reading.text_field = job.reading.prompt_field = job.reading.completion_field =
        job.reading.messages_field = "";
  }
  return files;
}

void OpenJob::agree_on_checkpoints(dist::Communicator& communicator) {
  model.agree_on_checkpoint(communicator);
  if (origin) origin->agree_on_checkpoint(communicator);
  for (ModelSource& companion : companions) companion.agree_on_checkpoint(communicator);
}

data::SourceOptions OpenJob::source_options(data::TextStore* store) const {
  const auto shares_rows = [](const ModelSource& each) { return each.spec.outline()->supports_documents(); };
  return {.mix = job.mix,
          .reading = job.reading,
          .store = store,
          .packing = job.packing,
          .shares_rows = shares_rows(model) && std::ranges::all_of(companions, shares_rows),
          .held_out = division.value_or(Division()).held_out,
          .least_rows = division.value_or(Division()).least_rows};
}

data::Sources OpenJob::read_in_memory() const {
  warn_of_wrong_tokenizer(model, own_tokenizer);
  data::Sources sources(job.data, job.val, token_options(), source_options());
  sources.log();
  return sources;
}

JobModels::JobModels(const Job& job, std::unique_ptr<nn::LanguageModel> built,
                     const std::vector<ModelSource>& frozen, DType dtype, Device device)
    : model(std::move(built)) {
  Companions pointers;
  for (const ModelSource& source : frozen) {
    companions.push_back(source.build_merged({.dtype = dtype, .device = device}));
    pointers.push_back(companions.back().get());
    pointers.back()->eval();
    for (const NamedParameter& each : pointers.back()->parameters()) each.variable.set_requires_grad(false);
  }
  if (job.objective_kind == ObjectiveKind::dpo) {
    objective = dpo_objective(*model, pointers.empty() ? nullptr : pointers[0], float(job.dpo_beta.value()));
  } else {
    objective = job.objective ? job.objective(*model, pointers) : Objective{.sum = token_loss(*model)};
  }
  WG_REQUIRE(objective.sum, "the job's objective has no sum");
  WG_REQUIRE(
      std::ranges::all_of(objective.companions,
                          [&](const nn::Module* each) { return std::ranges::count(pointers, each) > 0; }),
      "a job plans the memory of its companions, so name them in Job::companions, not in its objective");
  objective.companions.assign(pointers.begin(), pointers.end());
}

ModelSource open_trained_model(const Job& job) {
  const auto* const name = std::get_if<std::string>(&*job.model);
  WG_REQUIRE(name != nullptr || !job.out.empty(),
             "the job's model has no weights; give it `out`, and train it");
  std::filesystem::path path = job.out.empty() ? std::filesystem::path(*name) : job.out;
  if (job.best) {
    WG_REQUIRE(is_run_folder(path), "--best: {} is not a run, so it has no checkpoints to choose from",
               path.string());
    const std::optional<BestCheckpoint> best = best_checkpoint(path);
    WG_REQUIRE(best, "--best: no checkpoint of {} has been validated; leave the flag out for the newest",
               path.string());
    logging::info("the best checkpoint is that of step {}, with val_loss {:.4f}", best->step, best->val_loss);
    path = best->folder;
  }
  ModelSource source = ModelSource::open_trained(path);
  // The job of a LoRA run says where its base has gone.
  if (const auto& lora = source.record.lora; lora && name != nullptr && !job.out.empty() &&
                                             !path_exists(lora->base.folder) && path_exists(*name) &&
                                             job.model.given() && !is_run_folder(*name))
    source.base_folder = *name;
  apply_base(job, source);
  // A run holds what it made of the adapter that it began with.
  if (job.adapter && job.out.empty()) source.use_adapter(*job.adapter);
  return source;
}

TokenizerSource trained_tokenizer(const Job& job, const ModelSource& source) {
  const bool has_own =
      !job.out.empty() && !source.record.tokenizer.empty() && tokenizer_damage(job.out).empty();
  return source.tokenizer(has_own ? std::nullopt : job.tokenizer);
}

data::ReadOptions reading_of(const Job& job, TokenizerSource& tokenizer) {
  data::ReadOptions reading = job.reading;
  WG_REQUIRE(!reading.chat, "a job fits its tokenizer to the chat format, so name that in Job::chat_format");
  data::require_valid(reading);
  reading.chat = set_up_chat(tokenizer, job.chat_format);
  reading.prefers_chats = reading.prefers_chats || !job.chat_format.empty();
  return reading;
}

data::ReadOptions reading_of(const Job& job, TokenizerSource& tokenizer, ModelSource& model) {
  const int64_t before = tokenizer.tokenizer.vocab_size();
  data::ReadOptions reading = reading_of(job, tokenizer);
  if (tokenizer.tokenizer.vocab_size() > before) model.grow_vocabulary(tokenizer.tokenizer.vocab_size());
  return reading;
}

data::ReadOptions reading_to_show(const Job& job, const Paths& paths, TokenizerSource& tokenizer) {
  tokenizer = TokenizerSource::open(find_in_hub_cache(job.tokenizer.value_or("bytes")));
  data::ReadOptions reading = reading_of(job, tokenizer);
  if (data::look_at_records(paths, reading).preferences) reading.preferences = data::Preferences::pairs;
  return reading;
}

std::string stop_at_end_of_turn(TokenizerSource& source, const data::ChatFormat& format) {
  const std::string& token = format.end_of_turn();
  const std::optional<int32_t> id = source.tokenizer.special_token(token);
  if (id && std::ranges::count(source.stop_ids(), *id) == 0)
    source = source.with_chat({.end_of_turn = token});
  return token;
}

bool lacks_tokenizer(const ModelSource& model, const TokenizerSource& source) {
  return source.tokenizer.is_bytes() && model.checkpoint &&
         model.checkpoint->manifest.job.contains(kUnknownTokenizerFact);
}

void require_tokenizer(const ModelSource& model, const TokenizerSource& source) {
  WG_REQUIRE(!lacks_tokenizer(model, source),
             "{} was trained on token files, and does not have the tokenizer that made them; give that as "
             "--tokenizer",
             model.folder.string());
}

void warn_of_wrong_tokenizer(const ModelSource& model, const TokenizerSource& source) {
  if (!model.has_weights()) return;
  const data::Tokenizer& tokenizer = source.tokenizer;
  const std::string folder = model.folder.string(), own = model.record.tokenizer;
  const int64_t ids = model.spec.vocab_size();
  // Gemma 3's text models have no row for it.
  const bool has_image_token = tokenizer.special_token("<image_soft_token>") == ids;
  if (tokenizer.is_bytes() && ids > 256) {
    logging::warning("{} has {} token ids but no tokenizer, so text is taken as bytes; --tokenizer names one",
                     folder, ids);
  } else if (!own.empty() && own != tokenizer.fingerprint() && !model.record.first_rules) {
    logging::warning("{} was trained with another tokenizer than the one that --tokenizer names", folder);
  } else if (tokenizer.vocab_size() - (has_image_token ? 1 : 0) > ids) {
    logging::warning("the tokenizer has {} ids, and {} only {}; is it that model's?", tokenizer.vocab_size(),
                     folder, ids);
  }
}

nn::ModelOptions model_options(const Job& job, DType dtype, Device device) {
  return {.dtype = dtype,
          .device = device,
          .dropout = job.dropout,
          .recompute = job.recompute == Recompute::blocks,
          .recompute_activations = job.recompute == Recompute::activations};
}

}  // namespace wg::train
