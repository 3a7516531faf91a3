#include <cmath>

#include <fmt/ranges.h>

#include <widegrad/apps/jobs/claims.h>
#include <widegrad/apps/jobs/lora_base.h>
#include <widegrad/apps/jobs/new_tokens.h>
#include <widegrad/apps/jobs/other_parts.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/jobs/trainer_options.h>
#include <widegrad/apps/jobs/training.h>
#include <widegrad/apps/jobs/training_data.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/apps/train/model_facts.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/launch.h>
#include <widegrad/kernels/tuning.h>
#include <widegrad/nn/vocabulary.h>

namespace wg::train {
namespace {

namespace fs = std::filesystem;

std::vector<NamedParameter> trained_among(std::vector<NamedParameter> parameters) {
  std::erase_if(parameters, [](const NamedParameter& each) { return !each.variable.requires_grad(); });
  return parameters;
}

/// Such as "4 matrices with 83% of the parameters, such as 'up'".
std::string describe_share(const std::vector<NamedParameter>& some, const nn::Module& model) {
  int64_t count = 0;
  for (const NamedParameter& each : some) count += each.variable.numel();
  return fmt::format("{} {} with {:.2g}% of the parameters, such as '{}'", some.size(),
                     some.size() == 1 ? "matrix" : "matrices",
                     std::min(100 * double(count) / double(model.parameter_count()), 99.0), some.at(0).name);
}

void log_unsharded(const Job& job, const nn::LanguageModel& model) {
  std::vector<NamedParameter> loose = job.zero == 3 ? model.hidden_matrices() : std::vector<NamedParameter>();
  std::erase_if(loose, [](const NamedParameter& each) { return !dist::block_name(each.name).empty(); });
  if (loose.empty()) return;
  logging::warning("--zero 3 keeps {}, whole throughout a step; a block is known by a number in its name",
                   describe_share(loose, model));
}

/// A config's rates of dropout belong to the run that made the model.
void log_unused_dropout(const fs::path& folder) {
  const Json file = Json::read(folder / "config.json");
  for (const auto& [key, rate] : (file.has("text_config") ? file["text_config"] : file).members()) {
    const bool is_rate = key == "attention_dropout" || key.ends_with("_pdrop");
    if (is_rate && rate.is_number() && rate.as<double>() > 0)
      logging::info("the config's {} of {} is not used; --dropout sets this run's", excerpt(key),
                    rate.dump());
  }
}

void log_lora(const OpenJob& open, const nn::Module& model) {
  const nn::LoraConfig& config = open.model.lora.value().config;
  int64_t trained = 0;
  for (const NamedParameter& each : trained_among(model.parameters())) trained += each.variable.numel();
  logging::info("LoRA of rank {} and alpha {} on {}{}: {} parameters train", config.rank, config.alpha,
                excerpt(fmt::to_string(fmt::join(config.targets, " "))),
                config.trained.empty() ? "" : fmt::format(", with all of {}", fmt::join(config.trained, " ")),
                format_count(trained));
  if (const std::vector<NamedParameter> bare = nn::detail::bare_matrices(model); !bare.empty()) {
    logging::warning("LoRA reaches only an nn::Linear or a stack of them, and leaves out {}",
                     describe_share(bare, model));
  }
  if (!open.model.has_weights())
    logging::warning("the model has no weights, so LoRA adapts random ones; give --model a trained model");
  if (open.is_dpo() && !open.is_own_model && !open.model.lora->weights.empty()) {
    logging::warning(
        "DPO's reference is the base, without what the adapter has learned; to keep that in the "
        "reference, merge it with `widegrad export` and tune the result");
  }
}

void log_new_tokens(const OpenJob& open, const NewTokens& tokens) {
  const auto spelled = [&](int32_t id) { return excerpt(open.tokenizer.tokenizer.spelling(id)); };
  for (int64_t id = open.own_tokenizer.tokenizer.vocab_size(); id < open.tokenizer.tokenizer.vocab_size();
       ++id)
    logging::info("the chat format adds the token {}, as id {}", spelled(int32_t(id)), id);
  if (open.model.lora && !open.model.lora->config.rows.empty()) {
    const std::vector<int32_t>& ids = open.model.lora->config.rows.begin()->second;
    std::vector<std::string> names(ids.size());
    std::ranges::transform(ids, names.begin(), spelled);
    logging::info("the adapter has rows for tokens that its base never learned: {}", fmt::join(names, " "));
  }
  if (tokens.ends)
    logging::info("{} starts as {}", spelled(tokens.ends->second), spelled(tokens.ends->first));
  if (open.end_of_turn == "")
    logging::warning(
        "the chat template ends an answer with no token of this tokenizer, so the model does not "
        "learn to stop; for a base model, give a built-in format, as in --chat-format chatml");
}

/// Of the weights that the run needs and does not hold.
std::vector<BasePin> pins_of(const OpenJob& open) {
  std::vector<BasePin> pins;
  pins.emplace_back(open.model);
  for (const ModelSource& companion : open.companions) pins.push_back(BasePin::of_weights(companion));
  return pins;
}

/// Puts back what a job changes of the process's settings.
class ProcessSettings : wg::detail::Scoped {
 public:
  explicit ProcessSettings(const Job& job) : threads_(job.machine.threads ? num_threads() : 0) {
    if (job.deterministic) set_deterministic(true);  // NCCL is set up by it
    if (job.autotune) kernels::set_autotune(true);
  }
  ~ProcessSettings() {
    set_deterministic(deterministic_);
    kernels::set_autotune(autotune_);
    if (threads_ > 0) set_num_threads(threads_);
  }

 private:
  bool deterministic_ = deterministic(), autotune_ = kernels::autotune();
  int threads_;
};

}  // namespace

class Training::State {
 public:
  State(const Job& job, const Job& recalled);
  TrainResult run();

  nn::LanguageModel& model() const { return *models_.value().model; }
  const data::Tokenizer& tokenizer() const { return open_.tokenizer.tokenizer; }
  Trainer& trainer() { return trainer_.value(); }

 private:
  void fit_in_memory();
  void with_memory_advice(const std::function<void()>& work) const;
  void start();
  void require_step_for_changes() const;
  void build_models(const NewTokens& tokens);
  RunRecord record() const;
  void log_start(const NewTokens& tokens) const;

  ProcessSettings settings_;
  std::shared_ptr<dist::Communicator> communicator_;
  OpenJob open_;
  std::vector<BasePin> pins_ = pins_of(open_);
  Facts given_;
  Options options_;
  MemoryPlan plan_;
  int64_t free_memory_ = 0;
  std::optional<TrainingData> data_;
  std::optional<JobModels> models_;
  std::optional<OtherParts> other_parts_;  ///< Until the run has them.
  std::optional<Trainer> trainer_;
};

Training::State::State(const Job& job, const Job& recalled)
    : settings_(recalled), communicator_(recalled.machine.meet()), open_(job, OpenJob::Purpose::train) {
  require_run_or_empty(job.out);
  require_trainable(open_);
  if (!communicator_) communicator_ = open_.job.machine.join();
  open_.agree_on_checkpoints(*communicator_);
  pins_ = pins_of(open_);  // the ranks may have agreed on newer checkpoints
  given_ = job_facts(open_, /*settled=*/false);
  settle_before_data(open_);
  fit_in_memory();
  with_memory_advice([&] { start(); });
}

/// Settles the micro-batch, and refuses a run that cannot fit.
void Training::State::fit_in_memory() {
  const Job& job = open_.job;
  const int64_t share = ceil_div(job.batch, communicator_->size());
  const int64_t memory = job.machine.memory_per_rank(*communicator_);
  // A step's ids and targets, of which the prefetcher holds nine copies.
  WG_REQUIRE(share * open_.seq_len <= memory / 128,
             "--batch {} of {} tokens each does not fit in memory; lower it", *job.batch, open_.seq_len);
  free_memory_ = job.machine.free_memory_per_rank(*communicator_);
  plan_ = outline_plan(open_, communicator_->device(), communicator_->size());
  plan_.job.micro_batch =
      job.micro_batch ? std::min(*job.micro_batch, share) : choose_micro_batch(plan_, share, free_memory_);
  plan_ = measured(plan_);
  WG_REQUIRE(plan_.total() <= memory, "this run needs {} of memory per rank, and {} has {}\n\n{}",
             format_bytes(plan_.total()), plan_.device, format_bytes(memory), memory_advice(plan_, memory));
  const int64_t host = usable_memory(Device::cpu(), dist::ranks_on_this_machine());
  WG_REQUIRE(plan_.host <= host,
             "--offload needs {} of host memory per rank, and there is {}; try a lower --zero, --precision "
             "bf16-split or bf16-lean, --optimizer muon, or more machines",
             format_bytes(plan_.host), format_bytes(host));
}

void Training::State::with_memory_advice(const std::function<void()>& work) const {
  try {
    work();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("{}\n\n{}", error.what(), memory_advice(plan_, free_memory_)));
  } catch (const optim::Diverged& error) {
    throw optim::Diverged(
        fmt::format("{}\nThe option that detects anomalies is --detect-anomalies", error.what()));
  }
}

void Training::State::start() {
  const bool first_rank = communicator_->rank() == 0;
  if (first_rank) warn_of_wrong_tokenizer(open_.model, open_.own_tokenizer);
  TrainingData& data = data_.emplace(open_, *communicator_);
  data.folder()->set_starting_job(given_);
  settle_for_data(open_, data);
  require_step_for_changes();
  if (open_.job.batch != plan_.job.batch || open_.seq_len != plan_.seq_len()) fit_in_memory();
  options_ = trainer_options(open_, data);
  options_.micro_batch = plan_.micro_batch();

  std::vector<nn::Claim> claims;
  if (open_.job.recompute == Recompute::blocks) claims.push_back(nn::Claim::recompute);
  if (options_.micro_batch < options_.batch) claims.push_back(nn::Claim::micro_batch);
  require_claims(open_, data.train(), claims, *communicator_);
  const NewTokens tokens = train_new_tokens(open_, data, communicator_);
  build_models(tokens);
  write_record(record(), options_.model_facts, options_.settings, options_.layout);
  // After the record, which knows the model by the weights that it came with.
  if (tokens.ends) nn::copy_token(model(), open_.model.spec, tokens.ends->first, tokens.ends->second);
  if (first_rank) log_start(tokens);
  if (data.step() == 0 || open_.origin) {
    on_first_rank(*communicator_, "opening the model's other parts",
                  [&] { other_parts_.emplace(open_.origin ? *open_.origin : open_.model); });
  }
  // Their maps would keep the files on the disk.
  open_.model = {};
  open_.origin.reset();
  open_.companions.clear();

  trainer_.emplace(model(), models_->objective, data.train(), data.validation(), options_, communicator_,
                   data.folder());
  data.keep();
  if (first_rank) std::ranges::for_each(pins_, &BasePin::keep);
  pins_.clear();
}

/// Otherwise the result of the old settings would pass for that of the new ones.
void Training::State::require_step_for_changes() const {
  const Job& job = open_.job;
  const int64_t step = data_->step();
  if (step < std::min(job.steps.value(), job.stop_after.value_or(INT64_MAX))) return;
  const std::string changes = changed_settings(open_);
  WG_REQUIRE(changes.empty(),
             "{} is at step {} already, so no step is left for other settings: {}. Raise --steps to go on "
             "with them, or start a run in a new folder",
             (open_.branches ? job.from : job.out).string(), step, changes);
}

void Training::State::build_models(const NewTokens& tokens) {
  const Job& job = open_.job;
  const DType dtype = options_.optimizer.recipe.param_dtype;
  const RandomScope first_weights({.seed = job.seed});
  // The optimizer has each rank make its own shard. Only stage 3 gives it LoRA's base.
  const nn::LazyWeights lazy(!open_.model.lora || job.zero == 3);
  // What stays frozen is loaded in the dtype that it keeps. Other weights go unrounded to the optimizer.
  const bool trains_wider_tables = open_.model.lora && !open_.model.lora->config.trained.empty() &&
                                   std::ranges::count(job.groups, DType::fp32, &Group::param_dtype) > 0;
  const nn::ModelOptions how = model_options(
      job, open_.model.lora && !trains_wider_tables ? dtype : DType::fp32, communicator_->device());
  models_.emplace(job, open_.model.build(how), open_.companions, dtype, how.device);
  Job grouped = job;
  if (tokens.lr_scale != 1) {
    grouped.groups.insert(grouped.groups.begin(),
                          {nn::TokenRows::parameter_for("*."), false, tokens.lr_scale});
    options_.job[kRowRateFact] = fmt::to_string(tokens.lr_scale);
  }
  options_.optimizer.groups = apply_groups(grouped, model());
  if (trains_wider_tables && job.zero < 3) model().to(dtype);
}

RunRecord Training::State::record() const {
  const ModelSource& source = open_.model;
  RunRecord record{
      .initial_weights = RunRecord::kRandomWeights, .seq_len = open_.seq_len, .packing = data_->packing()};
  if (open_.is_own_model && !source.record.initial_weights.empty()) {
    record.initial_weights = source.record.initial_weights;
  } else if (source.has_weights()) {
    record.initial_weights = weights_fingerprint(model().parameters());
  }
  if (record.initial_weights != RunRecord::kRandomWeights && source.record.known_positions)
    record.known_positions = std::max(*source.record.known_positions, open_.seq_len);
  if (!source.lora) return record;
  LoraBase base = base_of(source, open_.job.seed);
  if (!base.folder.empty())
    base.folder_from_run = base.folder.lexically_relative(fs::weakly_canonical(fs::absolute(open_.job.out)));
  record.lora = {source.lora->config, base};
  return record;
}

void Training::State::log_start(const NewTokens& tokens) const {
  if (!open_.model.is_preset() && !open_.model.checkpoint) log_unused_dropout(open_.model.folder);
  if (open_.model.lora) log_lora(open_, model());
  for (const GroupSize& size : group_sizes(open_.job, model())) logging::info("{}", to_string(size));
  log_unsharded(open_.job, model());
  const auto* const name = std::get_if<std::string>(&*open_.job.model);
  logging::info("model {}: {}; {} parameters in {}{}",
                name != nullptr ? *name : open_.model.spec.architecture().name, describe(open_.model.spec),
                format_count(model().parameter_count()), options_.optimizer.recipe,
                open_.model.has_weights() || data_->step() > 0 ? "" : ", from random weights");
  for (size_t i = 0; i < open_.companions.size(); ++i) {
    logging::info("{} {}: {}; {} parameters, frozen", open_.is_dpo() ? "reference" : "companion",
                  open_.companions[i].folder.string(), describe(open_.companions[i].spec),
                  format_count(models_->companions[i]->parameter_count()));
  }
  const int64_t taken = options_.schedule.steps * options_.batch;
  data_->log(taken);
  log_new_tokens(open_, tokens);
  if (open_.is_dpo()) logging::info("DPO with beta {}; an example is a pair", open_.job.dpo_beta.value());
  const data::Dataset& examples = data_->train();
  logging::info("{} of {} x {} tokens ({:.3g} epochs), micro-batch {}, peak lr {:.3g}",
                format_count(options_.schedule.steps, "step"), options_.batch,
                examples.layout().input_shape[0], double(taken) / double(examples.size()),
                options_.micro_batch, options_.schedule.lr);
}

TrainResult Training::State::run() {
  const fs::path folder = trainer_->folder();
  on_first_rank(*communicator_, "saving the tokenizer", [&] {
    const bool starts = trainer_->step() == 0 || data_->folder()->origin() != nullptr;
    starts ? open_.tokenizer.save_in_run(folder) : open_.tokenizer.mend_in_run(folder);
    if (const auto parts = std::exchange(other_parts_, {}); parts && starts) parts->keep_in(folder);
  });
  TrainResult result{.steps = options_.schedule.steps, .first_rank = communicator_->rank() == 0};
  const DetectAnomalies detect(open_.job.detect_anomalies || wg::detail::modes().anomaly);
  with_memory_advice([&] { result.last = trainer_->run(); });
  result.step = trainer_->step();
  result.trained = result.last.has_value();
  if (!result.trained) {
    const std::string line = together(*communicator_, "reading the metrics", [&] {
      const std::vector<StepMetrics> recorded =
          result.first_rank ? read_metrics(folder) : std::vector<StepMetrics>();
      return recorded.empty() ? "" : to_json(recorded.back());
    })[0];
    if (!line.empty()) result.last = parse_metrics(line, "metrics.jsonl");
  }
  result.blow_up = trainer_->blow_up();
  std::error_code ignored;
  result.folder =
      fs::equivalent(open_.job.out, folder, ignored) ? open_.job.out : fs::path(shown_path(folder));
  const std::optional<BestCheckpoint> best = best_checkpoint(result.folder);
  if (best && result.last && result.last->val_loss && !(*result.last->val_loss <= best->val_loss))
    result.better = best;
  return result;
}

void TrainResult::require_sound() const {
  WG_ENSURE(
      blow_up.empty(),
      "{} has diverged: {}. Go on from a sound checkpoint with --from and a lower --lr, or check the data",
      folder.string(), blow_up);
  WG_ENSURE(
      !last || std::isfinite(last->val_loss.value_or(0)),
      "{} has diverged: its validation loss is not finite. Start again with a lower --lr, or check the data",
      folder.string());
}

void check_training(const Job& job) {
  require_run_or_empty(job.out);
  require_trainable(OpenJob(job, OpenJob::Purpose::train));
}

Training::Training(const Job& job) : state_(std::make_unique<State>(job, job.recalled())) {}
Training::~Training() = default;
Training::Training(Training&&) noexcept = default;
Training& Training::operator=(Training&&) noexcept = default;

TrainResult Training::run() { return state_->run(); }
nn::LanguageModel& Training::model() { return state_->model(); }
const data::Tokenizer& Training::tokenizer() const { return state_->tokenizer(); }
Trainer& Training::trainer() { return state_->trainer(); }

TrainResult Job::train() const {
  TrainResult result = Training(*this).run();
  result.require_sound();
  return result;
}

}  // namespace wg::train
