// widegrad train
#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/cli/train_data.h>
#include <widegrad/apps/data/chat/format.h>
#include <widegrad/apps/jobs/lora_run.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/run/data_rules.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/run/signals.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/apps/train/model_facts.h>
#include <widegrad/apps/train/token_loss.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/launch.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/kernels/tuning.h>
#include <widegrad/nn/cost.h>

namespace wg::cli {
namespace {

/// Tells one pretrained model from another of the same shape, by the start of each parameter.
std::string weights_fingerprint(const nn::Module& model) {
  Checksum sum;
  for (const auto& [name, variable] : model.parameters()) {
    const Tensor start = variable.value().view({-1}).slice(0, 0, std::min<int64_t>(variable.numel(), 1024));
    const std::vector<float> values = kernels::values_of(start).to_vector();
    sum.add(std::as_bytes(std::span(values)));
  }
  return sum.hex();
}

void log_lora(const train::ModelSource& source, const nn::Module& model) {
  const nn::LoraConfig& config = source.lora.value().config;
  int64_t trained = 0;
  for (const auto& [name, variable] : model.parameters())
    trained += variable.requires_grad() ? variable.numel() : 0;
  logging::info("LoRA of rank {} and alpha {} on {}{}: {} parameters train", config.rank, config.alpha,
                excerpt(fmt::to_string(fmt::join(config.targets, " "))),
                config.trained.empty() ? "" : fmt::format(", with all of {}", fmt::join(config.trained, " ")),
                format_count(trained));
  if (!source.has_weights())
    logging::warning("the model has no weights, so LoRA adapts random ones; give --model a trained model");
}

class TrainCommand {
 public:
  int run(Flags& flags);

 private:
  void declare(Flags& flags);
  void resolve();
  void set_length(int64_t steps);
  train::MemoryPlan fit_in_memory(dist::Communicator& communicator);
  std::unique_ptr<nn::LanguageModel> build_model(Device device) const;
  void train_model(const std::shared_ptr<dist::Communicator>& communicator);
  void print_result(const train::Trainer& trainer, const std::optional<train::StepMetrics>& last) const;

  TrainDataFlags data_;
  std::string model_name_ = "tiny", schedule_ = "cosine";
  std::optional<std::filesystem::path> tokenizer_path_;
  std::optional<int64_t> steps_, seq_len_flag_, vocab_size_, micro_batch_, warmup_, stop_after_, val_tokens_;
  std::optional<double> epochs_, lr_, peak_teraflops_;
  float dropout_ = 0;
  bool recompute_ = false, recompute_activations_ = false;
  bool deterministic_ = false, autotune_ = false, anomalies_ = false, json_ = false;
  LoraFlags lora_;
  MachineFlags machine_;
  RecipeFlags recipe_;
  RuleFlags rule_;
  train::Options options_{.optimizer = {.weight_decay = 0.1, .clip = 1}, .val_every = 250, .save_every = 250};

  // What resolve() makes of the flags.
  train::ModelSource model_;
  train::TokenizerSource own_tokenizer_, tokenizer_;  // without and with what a chat format adds
  int64_t seq_len_ = 0;
  int64_t free_memory_ = 0;
};

void TrainCommand::declare(Flags& flags) {
  optim::Schedule& schedule = options_.schedule;
  data_.declare(flags);
  flags.add("--out RUN", options_.folder, "The run's folder. If it holds a run, that run resumes")
      ->required();
  flags.add_config();

  flags.add(
      "--model PRESET|DIR", model_name_,
      fmt::format("{}, a Hugging Face folder or a run", fmt::join(nn::ModelSpec::preset_names(), ", ")));
  flags.add("--tokenizer DIR", tokenizer_path_, kTokenizerHelp);
  flags.add("--vocab-size N", vocab_size_,
            "A preset's number of token ids (default: its own, or the tokenizer's)",
            between(1, nn::GptConfig::kMaxVocabSize));
  flags.add("--dropout X", dropout_, "On embeddings and residual branches", between(0, 1));
  lora_.declare(flags);

  flags.add("--steps N", steps_, fmt::format("Optimizer steps (default: {})", schedule.steps),
            between(1, train::Options::kMaxSteps));
  flags.add("--epochs X", epochs_, "In place of --steps: this many times the number of training examples");
  flags.add("--seq-len T", seq_len_flag_, "Tokens per sequence (default: the model's context, up to 1024)",
            between(1, nn::GptConfig::kMaxContextLength));
  flags.add("--batch N", options_.batch, "Sequences per step, over all ranks",
            between(1, train::Options::kMaxBatch));
  flags.add("--micro-batch N", micro_batch_, "The most per forward pass per rank (default: what fits)",
            at_least(1));
  flags.add("--seed N", options_.seed, "For initial weights, data order, dropout and rounding");

  flags.add("--lr X", lr_,
            "The peak rate (default: 0.4 / width, up to 0.003; 5e-5 from weights; 3e-4 with LoRA)",
            between(0, kMaxRate));
  flags.add("--schedule NAME", schedule_, "What follows the warm-up", one_of({"cosine", "constant", "wsd"}));
  flags.add("--warmup N", warmup_, "Steps of warm-up (default: a twentieth, up to 1000)", at_least(0));
  flags.add("--final-lr-fraction X", schedule.final_fraction, "The last rate over the peak", between(0, 1));
  flags.add("--decay-fraction X", schedule.decay_fraction, "The share of steps in wsd's decay",
            between(0, 1));
  flags.add("--weight-decay X", options_.optimizer.weight_decay, "For matrices and embeddings",
            between(0, kMaxRate));
  flags.add("--clip X", options_.optimizer.clip, "The largest gradient norm; 0 turns clipping off",
            at_least(0));
  rule_.declare(flags);
  recipe_.declare(flags);

  machine_.declare(flags, true);
  declare_sharding(flags, options_.optimizer.sharding);
  declare_recompute(flags, recompute_, recompute_activations_);
  flags.add("--deterministic", deterministic_, "Repeat bit for bit on a GPU too, at a cost in memory");
  flags.add("--cuda-graph", options_.cuda_graph, "Capture the step as a CUDA graph");
  flags.add("--autotune", autotune_, "Time the GPU's GEMM algorithms, and keep the choices with the run");

  flags.add("--save-every N", options_.save_every, "Steps between checkpoints; 0 saves only the last",
            at_least(0));
  flags.add("--keep N", options_.keep, "Checkpoints to keep; 0 keeps all", at_least(0));
  flags.add("--stop-after N", stop_after_, "Save and exit after step N; the schedule spans --steps",
            at_least(1));
  flags.add("--val-every N", options_.val_every, "Steps between validations; 0 for only the last",
            at_least(0));
  flags.add("--val-tokens N", val_tokens_,
            "Cap on validation; 0 for none (default: 2^20, or 20 batches if more)", at_least(0));
  flags.add("--log-every N", options_.log_every, "Steps between extra log lines; 0 for none", at_least(0));
  flags.add("--tensorboard", options_.tensorboard, "Also write event files, to RUN/tensorboard");
  flags.add("--diagnostics", options_.optimizer.diagnostics, "Record lost updates and descent quality");
  flags.add("--profile", options_.profile, "Show the time per kernel at the end");
  flags.add("--peak-tflops X", peak_teraflops_, "One device's peak, for MFU (default: known for common GPUs)",
            at_least(0));
  flags.add("--detect-anomalies", anomalies_, "Stop at the first op that makes a NaN or an infinity; slow");
  flags.add("--json", json_, "Print the last step's metrics as JSON");
}

/// Fills in the defaults that depend on other flags, and refuses what it can before any rank starts.
void TrainCommand::resolve() {
  WG_REQUIRE(dropout_ < 1, "--dropout must be below 1, got {}", dropout_);
  WG_REQUIRE(
      !options_.cuda_graph || !(options_.profile || anomalies_),
      "--cuda-graph cannot go with --profile or --detect-anomalies, which wait for each kernel; drop one");
  WG_REQUIRE(!steps_ || !epochs_, "--epochs takes the place of --steps; give only one, here or in --config");
  WG_REQUIRE(epochs_.value_or(1) > 0, "--epochs must be above 0, got {}", *epochs_);
  options_.optimizer.recipe = recipe_.recipe();
  options_.rule = rule_.rule();
  rule_.matrix_rule();  // refuses its settings
  train::require_run_or_empty(options_.folder);
  std::error_code ignored;
  model_ = train::ModelSource::open(model_name_);
  // A run that names itself as its model resumes without whatever it started from, which may be gone.
  const train::Manifest* own =
      model_.checkpoint && std::filesystem::equivalent(model_.folder, options_.folder, ignored)
          ? &model_.checkpoint->manifest
          : nullptr;
  if (own != nullptr && !lr_ && own->settings.contains("lr"))
    lr_ = Json::parse(own->settings.at("lr"), "lr").as<double>();

  lora_.apply(model_);
  const data::Rules rules = train::rules_of(train::find_manifest(options_.folder));
  own_tokenizer_ = tokenizer_ = model_.tokenizer(tokenizer_path_, rules);
  WG_REQUIRE(
      rules != data::Rules::first || !data_.reading.has_chat_format(),
      "--chat-format: this run began before chats could be read; leave the flag out, or start a new run");
  if (rules != data::Rules::first) data_.reading.set_up_chat(model_, tokenizer_);
  seq_len_ = fit_seq_len(model_, seq_len_flag_);
  nn::ModelSpec& spec = model_.spec;
  WG_REQUIRE(!vocab_size_ || model_.is_preset(), "--vocab-size is for presets; {} has its own", model_name_);
  if (model_.is_preset()) {
    spec = spec.with("vocab_size",
                     vocab_size_.value_or(std::max(spec.vocab_size(), tokenizer_.tokenizer.vocab_size())));
  }

  optim::Schedule& schedule = options_.schedule;
  schedule.kind = optim::parse_schedule_kind(schedule_);
  const auto outline = spec.outline();
  const int64_t width = outline->head().weight().size(1);
  schedule.lr = lr_.value_or(model_.lora            ? 3e-4
                             : model_.has_weights() ? 5e-5
                                                    : std::min(3e-3, 0.4 / double(width)));
  set_length(steps_.value_or(schedule.steps));
  options_.stop_after = stop_after_.value_or(0);
  options_.val_examples =
      val_tokens_ ? *val_tokens_ / seq_len_ : std::max((1 << 20) / seq_len_, 20 * options_.batch);
  if (val_tokens_.value_or(0) > 0) options_.val_examples = std::max<int64_t>(options_.val_examples, 1);
  const nn::Cost cost = nn::measure_cost(spec, {.seq_len = seq_len_, .dropout = dropout_});
  WG_REQUIRE(dropout_ == 0 || cost.draws_random_numbers, "--dropout: the architecture '{}' has no dropout",
             spec.architecture().name);
  options_.flops_per_token =
      model_.lora
          ? nn::measure_cost(spec, {.seq_len = seq_len_, .lora = &model_.lora->config}).flops_per_token
          : cost.flops_per_token;
  options_.peak_flops = peak_teraflops_.value_or(0) * 1e12;
  options_.model_facts = train::model_facts(spec, tokenizer_.tokenizer);
  if (own != nullptr && own->model.contains(train::kInitialWeightsFact))
    options_.model_facts.insert(*own->model.find(train::kInitialWeightsFact));
  if (const std::optional<int64_t> known = model_.has_weights() ? model_.known_positions() : std::nullopt)
    options_.layout[train::kKnownPositionsFact] = fmt::to_string(std::max(*known, seq_len_));
  options_.default_facts = {{train::kInitialWeightsFact, train::kRandomWeights}, {"dropout", "0"}};
  // The model is the architecture's own, even where --dropout changes its layers.
  train::detail::note_custom_layers(options_, *outline);
  options_.settings = rule_.settings();
  options_.settings.insert({{"dropout", fmt::to_string(dropout_)}, {"seq-len", fmt::to_string(seq_len_)}});
}

void TrainCommand::set_length(int64_t steps) {
  options_.schedule.steps = steps;
  options_.schedule.warmup = warmup_.value_or(std::min<int64_t>(steps / 20, 1000));
  options_.schedule.validate();
}

/// Settles the micro-batch, and refuses a run that cannot fit.
train::MemoryPlan TrainCommand::fit_in_memory(dist::Communicator& communicator) {
  train::PlanRequest request{.model = model_.spec,
                             .recipe = options_.optimizer.recipe,
                             .ranks = communicator.size(),
                             .moments = static_cast<int>(options_.rule.moments.size()),
                             .seq_len = seq_len_,
                             .device = communicator.device(),
                             .recompute = recompute_,
                             .sharding = options_.optimizer.sharding,
                             .matrix_rule = rule_.matrix_rule(),
                             .recompute_activations = recompute_activations_};
  if (model_.lora) request.lora = model_.lora->config;
  const int64_t share = ceil_div(options_.batch, communicator.size());
  const int64_t memory = machine_.memory_per_rank(communicator);
  // A step's ids and targets, of which the prefetcher holds nine copies.
  WG_REQUIRE(share * seq_len_ <= memory / 128,
             "--batch {} of {} tokens each does not fit in memory; lower it", options_.batch, seq_len_);
  free_memory_ = machine_.free_memory_per_rank(communicator);
  request.micro_batch =
      micro_batch_ ? std::min(*micro_batch_, share) : train::choose_micro_batch(request, share, free_memory_);
  options_.micro_batch = request.micro_batch;
  train::MemoryPlan plan = train::plan_memory(request);
  require_fits(plan, memory);
  const int64_t host = usable_memory(Device::cpu(), dist::ranks_on_this_machine());
  WG_REQUIRE(plan.host <= host,
             "--offload needs {} of host memory per rank, and there is {}; try a lower --zero, --precision "
             "bf16-split or bf16-kahan, --optimizer muon, or more machines",
             format_bytes(plan.host), format_bytes(host));
  return plan;
}

int TrainCommand::run(Flags& flags) {
  declare(flags);
  flags.parse(
      {"widegrad train --data book.txt --out runs/book",
       "widegrad train --data shards/ --model gpt2 --batch 512 --steps 19000 --ranks 8 --out runs/gpt2",
       "widegrad train --data chat.jsonl --model SmolLM2-135M/ --seq-len 512 --steps 200 --out runs/chat",
       "widegrad train --data chat.jsonl --model SmolLM2-135M-Instruct/ --lora-rank 16 --out runs/lora",
       "widegrad train --data web/ code/ --mix 3 1 --epochs 2 --out runs/mixed",
       "widegrad train --data shards/ --model Llama-3-8B/ --zero 3 --recompute --ranks 8 --out runs/8b",
       "widegrad train --config run.toml --precision bf16-stochastic"});
  resolve();
  if (machine_.starts_ranks()) {
    model_ = {};  // each rank opens its own
    return machine_.supervise();
  }
  set_deterministic(deterministic_);  // NCCL is set up by it
  const std::shared_ptr<dist::Communicator> communicator = machine_.join();
  model_.agree_on_checkpoint(*communicator);
  const train::MemoryPlan plan = fit_in_memory(*communicator);
  try {
    train_model(communicator);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("{}\n\n{}", error.what(), memory_advice(plan, free_memory_)));
  }
  return 0;
}

std::unique_ptr<nn::LanguageModel> TrainCommand::build_model(Device device) const {
  // The optimizer has each rank make its own shard. Only stage 3 gives it LoRA's base.
  const nn::LazyWeights lazy(!model_.lora || options_.optimizer.sharding.zero == 3);
  // LoRA's base is loaded in the dtype that it keeps. Other weights go unrounded to the optimizer.
  return model_.build({.dtype = model_.lora ? options_.optimizer.recipe.param_dtype : DType::fp32,
                       .device = device,
                       .dropout = dropout_,
                       .recompute = recompute_,
                       .recompute_activations = recompute_activations_});
}

void TrainCommand::train_model(const std::shared_ptr<dist::Communicator>& communicator) {
  const bool first_rank = communicator->rank() == 0;
  kernels::set_autotune(autotune_);
  if (first_rank) warn_of_wrong_tokenizer(model_, own_tokenizer_);
  TrainData data(data_, options_.folder, {seq_len_, model_.spec.vocab_size(), tokenizer_.tokenizer},
                 tokenizer_, *communicator, machine_.threads_for_one_rank(),
                 model_.spec.outline()->supports_documents());
  const data::Dataset& examples = data.sources().train();
  options_.settings.merge(data.settings());
  if (epochs_) set_length(data.steps_for(*epochs_, options_.batch));

  manual_seed(options_.seed);
  if (model_.lora) train::record_lora(options_, model_);
  const auto model = build_model(communicator->device());
  if (std::optional<optim::Rule> rule = rule_.matrix_rule()) {
    std::vector<NamedParameter> matrices = model->hidden_matrices();
    std::erase_if(matrices, [](const NamedParameter& each) { return !each.variable.requires_grad(); });
    WG_REQUIRE(!matrices.empty(), "--optimizer {}: the model trains no matrix but its embeddings and head",
               rule_.name);
    options_.optimizer.groups.push_back({.parameters = std::move(matrices), .rule = std::move(rule)});
  }
  if (model_.lora) {
    if (first_rank) log_lora(model_, *model);
    if (first_rank) train::pin_base(model_);
    if (first_rank && model_.lora->config.trained.empty() &&
        tokenizer_.chat_template() != own_tokenizer_.chat_template()) {
      logging::warning(
          "the model is given a new chat format, and LoRA leaves the embeddings of its tokens as they are; "
          "if answers do not stop, give --lora-embeddings");
    }
    model_.lora->weights.clear();
  }
  options_.model_facts.emplace(train::kInitialWeightsFact,
                               model_.has_weights() ? weights_fingerprint(*model) : train::kRandomWeights);
  model_.checkpoint.reset();  // its maps would keep the files on the disk
  if (first_rank) {
    const int64_t taken = options_.schedule.steps * options_.batch;
    logging::info("model {}: {}; {} parameters in {}", model_name_, describe(model_.spec),
                  format_count(model->parameter_count()), options_.optimizer.recipe);
    data.sources().log(taken);
    if (const auto chat = data_.reading.options().chat)
      logging::info("any conversations take the chat format {}", excerpt(chat->name));
    for (int64_t id = own_tokenizer_.tokenizer.vocab_size(); id < tokenizer_.tokenizer.vocab_size(); ++id)
      logging::info("the chat format adds the token {}, as id {}",
                    excerpt(tokenizer_.tokenizer.spelling(int32_t(id))), id);
    logging::info("{} of {} x {} tokens ({:.3g} epochs), micro-batch {}, peak lr {:.3g}",
                  format_count(options_.schedule.steps, "step"), options_.batch,
                  examples.layout().input_shape[0], double(taken) / double(examples.size()),
                  options_.micro_batch, options_.schedule.lr);
  }

  const train::LossFunction loss = train::token_loss(*model);
  train::Trainer trainer(*model, loss, examples, data.sources().validation(), options_, communicator,
                         data.folder());
  data.keep();
  // Never destroyed: a signal that arrives while the process exits must not turn a saved run into a failure.
  [[maybe_unused]] static const auto* const kSignals = new train::StopSignals;
  train::on_first_rank(*communicator, "saving the tokenizer", [&] {
    const bool there = std::filesystem::exists(trainer.folder() / "tokenizer" / "tokenizer.json");
    if (trainer.step() == 0 || !there) tokenizer_.save_in_run(trainer.folder());
  });
  const DetectAnomalies detect(anomalies_);
  const std::optional<train::StepMetrics> last = trainer.run();
  if (first_rank) print_result(trainer, last);
}

void TrainCommand::print_result(const train::Trainer& trainer,
                                const std::optional<train::StepMetrics>& last) const {
  std::error_code ignored;
  const bool moved = !std::filesystem::equivalent(options_.folder, trainer.folder(), ignored);
  const std::string run = printable(moved ? shown_path(trainer.folder()) : options_.folder.string());
  const int64_t steps = options_.schedule.steps;
  if (!last) {
    logging::info("nothing to do: {} is at step {} already; raise {} to go on", run, trainer.step(),
                  trainer.step() < steps ? "--stop-after"
                  : epochs_              ? "--epochs"
                                         : "--steps");
  } else if (last->step < steps) {
    logging::info("stopped at step {} of {}; run the command again{} to resume", last->step, steps,
                  last->step == stop_after_ ? " without --stop-after" : "");
  }
  std::optional<train::StepMetrics> shown = last;
  if (!shown) {
    const std::vector<train::StepMetrics> recorded = train::read_metrics(trainer.folder());
    if (!recorded.empty()) shown = recorded.back();
  }
  if (json_) print((shown ? to_json(*shown) : Json::object({{"step", trainer.step()}}).line()) + "\n");
  if (!shown) return;
  if (!json_) {
    print(fmt::format("{}: step {}, loss {:.4f}{}\n", run, shown->step, shown->loss,
                      shown->val_loss ? fmt::format(", val_loss {:.4f}", *shown->val_loss) : ""));
  }
  WG_ENSURE(
      std::isfinite(shown->val_loss.value_or(0)),
      "{} has diverged: its validation loss is not finite. Start again with a lower --lr, or check the data",
      run);
}

}  // namespace

int run_train(Flags& flags) { return TrainCommand().run(flags); }

}  // namespace wg::cli
