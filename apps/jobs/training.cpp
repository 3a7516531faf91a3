#include <cmath>

#include <fmt/ranges.h>

#include <widegrad/apps/jobs/lora_base.h>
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

namespace wg::train {
namespace {

namespace fs = std::filesystem;

std::vector<NamedParameter> trained_among(std::vector<NamedParameter> parameters) {
  std::erase_if(parameters, [](const NamedParameter& each) { return !each.variable.requires_grad(); });
  return parameters;
}

void log_lora(const OpenJob& open, const nn::Module& model) {
  const nn::LoraConfig& config = open.model.lora.value().config;
  int64_t trained = 0;
  for (const NamedParameter& each : trained_among(model.parameters())) trained += each.variable.numel();
  logging::info("LoRA of rank {} and alpha {} on {}{}: {} parameters train", config.rank, config.alpha,
                excerpt(fmt::to_string(fmt::join(config.targets, " "))),
                config.trained.empty() ? "" : fmt::format(", with all of {}", fmt::join(config.trained, " ")),
                format_count(trained));
  if (!open.model.has_weights())
    logging::warning("the model has no weights, so LoRA adapts random ones; give --model a trained model");
  if (config.trained.empty() &&
      open.tokenizer.tokenizer.chat_template() != open.own_tokenizer.tokenizer.chat_template()) {
    logging::warning(
        "the model is given a new chat format, and LoRA leaves the embeddings of its tokens as they are; "
        "if answers do not stop, give --lora-embeddings");
  }
}

}  // namespace

class Training::State {
 public:
  explicit State(const Job& job);
  TrainResult run();

  nn::LanguageModel& model() const { return *models_.value().model; }
  const data::Tokenizer& tokenizer() const { return open_.tokenizer.tokenizer; }
  Trainer& trainer() { return trainer_.value(); }

 private:
  void fit_in_memory();
  void with_memory_advice(const std::function<void()>& work) const;
  void start();
  void build_models();
  RunRecord record() const;
  void log_start() const;

  OpenJob open_;
  BasePin pin_{open_.model};
  Options options_;
  std::shared_ptr<dist::Communicator> communicator_;
  MemoryPlan plan_;
  int64_t free_memory_ = 0;
  std::optional<TrainingData> data_;
  std::optional<JobModels> models_;
  std::optional<Trainer> trainer_;
};

Training::State::State(const Job& job)
    : open_(job, OpenJob::Purpose::train), options_(trainer_options(open_)) {
  require_run_or_empty(job.out);
  if (job.deterministic) set_deterministic(true);  // NCCL is set up by it
  if (job.autotune) kernels::set_autotune(true);
  communicator_ = job.machine.join();
  open_.agree_on_checkpoints(*communicator_);
  pin_ = BasePin(open_.model);  // the ranks may have agreed on a newer checkpoint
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
             "--batch {} of {} tokens each does not fit in memory; lower it", job.batch, open_.seq_len);
  free_memory_ = job.machine.free_memory_per_rank(*communicator_);
  plan_ = outline_plan(open_, communicator_->device(), communicator_->size());
  plan_.job.micro_batch = options_.micro_batch =
      job.micro_batch ? std::min(*job.micro_batch, share) : choose_micro_batch(plan_, share, free_memory_);
  plan_ = measured(plan_);
  WG_REQUIRE(plan_.total() <= memory, "this run needs {} of memory per rank, and {} has {}\n\n{}",
             format_bytes(plan_.total()), plan_.device, format_bytes(memory), memory_advice(plan_, memory));
  const int64_t host = usable_memory(Device::cpu(), dist::ranks_on_this_machine());
  WG_REQUIRE(plan_.host <= host,
             "--offload needs {} of host memory per rank, and there is {}; try a lower --zero, --precision "
             "bf16-split or bf16-kahan, --optimizer muon, or more machines",
             format_bytes(plan_.host), format_bytes(host));
}

void Training::State::with_memory_advice(const std::function<void()>& work) const {
  try {
    work();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("{}\n\n{}", error.what(), memory_advice(plan_, free_memory_)));
  }
}

void Training::State::start() {
  const bool first_rank = communicator_->rank() == 0;
  if (first_rank) warn_of_wrong_tokenizer(open_.model, open_.own_tokenizer);
  TrainingData& data = data_.emplace(open_, *communicator_);
  options_.settings.merge(data.settings());
  if (open_.job.epochs) options_.schedule = schedule_of(open_, data.steps_for(*open_.job.epochs));

  build_models();
  write_record(record(), options_.model_facts, options_.settings, options_.layout);
  if (first_rank) log_start();
  // Their maps would keep the files on the disk.
  open_.model = {};
  open_.companions.clear();

  trainer_.emplace(model(), models_->objective, data.train(), data.validation(), options_, communicator_,
                   data.folder());
  data.keep();
  if (first_rank) pin_.keep();
  pin_ = {};
}

void Training::State::build_models() {
  const Job& job = open_.job;
  const DType dtype = options_.optimizer.recipe.param_dtype;
  const RandomScope first_weights({.seed = job.seed});
  // The optimizer has each rank make its own shard. Only stage 3 gives it LoRA's base.
  const nn::LazyWeights lazy(!open_.model.lora || job.sharding.zero == 3);
  // What stays frozen is loaded in the dtype that it keeps. Other weights go unrounded to the optimizer.
  const nn::ModelOptions how =
      model_options(job, open_.model.lora ? dtype : DType::fp32, communicator_->device());
  models_.emplace(job, open_.model.build(how), open_.companions, dtype, how.device);
  if (std::optional<optim::Rule> rule = matrix_rule(job)) {
    std::vector<NamedParameter> matrices = trained_among(model().hidden_matrices());
    WG_REQUIRE(!matrices.empty(), "--optimizer muon: the model trains no matrix but its embeddings and head");
    options_.optimizer.groups.push_back({.parameters = std::move(matrices), .rule = std::move(rule)});
  }
}

RunRecord Training::State::record() const {
  const ModelSource& source = open_.model;
  RunRecord record{
      .initial_weights = RunRecord::kRandomWeights, .seq_len = open_.seq_len, .packing = data_->packing()};
  if (is_own_model(open_) && !source.record.initial_weights.empty()) {
    record.initial_weights = source.record.initial_weights;
  } else if (source.has_weights()) {
    record.initial_weights = weights_fingerprint(model().parameters());
  }
  if (source.has_weights() && source.record.known_positions)
    record.known_positions = std::max(*source.record.known_positions, open_.seq_len);
  if (!source.lora) return record;
  LoraBase base = base_of(source, open_.job.seed);
  if (!base.folder.empty())
    base.folder_from_run = base.folder.lexically_relative(fs::weakly_canonical(fs::absolute(open_.job.out)));
  record.lora = {source.lora->config, base};
  return record;
}

void Training::State::log_start() const {
  if (open_.model.lora) log_lora(open_, model());
  const auto* const name = std::get_if<std::string>(&open_.job.model);
  logging::info("model {}: {}; {} parameters in {}",
                name != nullptr ? *name : open_.model.spec.architecture().name, describe(open_.model.spec),
                format_count(model().parameter_count()), options_.optimizer.recipe);
  for (size_t i = 0; i < open_.companions.size(); ++i) {
    logging::info("companion {}: {}; {} parameters, frozen", open_.companions[i].folder.string(),
                  describe(open_.companions[i].spec),
                  format_count(models_->companions[i]->parameter_count()));
  }
  const int64_t taken = options_.schedule.steps * options_.batch;
  data_->log(taken);
  for (int64_t id = open_.own_tokenizer.tokenizer.vocab_size(); id < tokenizer().vocab_size(); ++id)
    logging::info("the chat format adds the token {}, as id {}", excerpt(tokenizer().spelling(int32_t(id))),
                  id);
  const data::Dataset& examples = data_->train();
  logging::info("{} of {} x {} tokens ({:.3g} epochs), micro-batch {}, peak lr {:.3g}",
                format_count(options_.schedule.steps, "step"), options_.batch,
                examples.layout().input_shape[0], double(taken) / double(examples.size()),
                options_.micro_batch, options_.schedule.lr);
}

TrainResult Training::State::run() {
  const fs::path folder = trainer_->folder();
  on_first_rank(*communicator_, "saving the tokenizer", [&] {
    trainer_->step() == 0 ? open_.tokenizer.save_in_run(folder) : open_.tokenizer.mend_in_run(folder);
  });
  TrainResult result{.steps = options_.schedule.steps, .first_rank = communicator_->rank() == 0};
  const DetectAnomalies detect(open_.job.detect_anomalies || wg::detail::modes().anomaly);
  with_memory_advice([&] { result.last = trainer_->run(); });
  result.step = trainer_->step();
  result.trained = result.last.has_value();
  if (!result.trained && result.first_rank) {
    const std::vector<StepMetrics> recorded = read_metrics(folder);
    if (!recorded.empty()) result.last = recorded.back();
  }
  std::error_code ignored;
  result.folder =
      fs::equivalent(open_.job.out, folder, ignored) ? open_.job.out : fs::path(shown_path(folder));
  return result;
}

void TrainResult::require_finite() const {
  WG_ENSURE(
      !last || std::isfinite(last->val_loss.value_or(0)),
      "{} has diverged: its validation loss is not finite. Start again with a lower --lr, or check the data",
      folder.string());
}

void check_training(const Job& job) {
  trainer_options(OpenJob(job, OpenJob::Purpose::train));
  require_run_or_empty(job.out);
}

Training::Training(const Job& job) : state_(std::make_unique<State>(job)) {}
Training::~Training() = default;
Training::Training(Training&&) noexcept = default;
Training& Training::operator=(Training&&) noexcept = default;

TrainResult Training::run() { return state_->run(); }
nn::LanguageModel& Training::model() { return state_->model(); }
const data::Tokenizer& Training::tokenizer() const { return state_->tokenizer(); }
Trainer& Training::trainer() { return state_->trainer(); }

TrainResult Job::train() const {
  TrainResult result = Training(*this).run();
  result.require_finite();
  return result;
}

}  // namespace wg::train
