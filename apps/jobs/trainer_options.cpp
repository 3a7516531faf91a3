#include <algorithm>
#include <cmath>

#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/jobs/trainer_options.h>
#include <widegrad/apps/train/model_facts.h>

namespace wg::train {
namespace {

constexpr int64_t kDefaultSteps = 1000;
/// The most that trained weights get by default.
constexpr int64_t kDefaultEpochs = 3;
/// What a small set's batches and rows are fitted to. With far fewer, the default rates teach little.
constexpr int64_t kAmpleSteps = 100;
/// A loss that stays blown up for this long is not coming back.
constexpr int64_t kMostBlownSteps = 200;

void require_settings(const Job& job) {
  WG_REQUIRE(!job.out.empty(), "the job needs `out`, a folder for its run");
  WG_REQUIRE(!job.data.empty() || job.dataset, "--data is required, since {} {}", job.out.string(),
             is_run_folder(job.out) ? "does not say where its data is" : "holds no run to resume");
  WG_REQUIRE(job.data.empty() || !job.dataset, "the job needs either `data` or a `dataset`");
  WG_REQUIRE(job.dataset ? job.val.empty() && job.mix.empty() : !job.val_dataset,
             "`val` and `mix` go with the job's `data`, and `val_dataset` with its `dataset`");
  WG_REQUIRE(job.batch >= 1 && job.batch <= Options::kMaxBatch, "--batch must be from 1 to {}, got {}",
             Options::kMaxBatch, *job.batch);
  WG_REQUIRE(job.dropout >= 0 && job.dropout < 1, "--dropout must be below 1 and at least 0, got {}",
             *job.dropout);
  WG_REQUIRE(
      !job.cuda_graph || !(job.profile || job.detect_anomalies),
      "--cuda-graph cannot go with --profile or --detect-anomalies, which wait for each kernel; drop one");
  WG_REQUIRE(!job.steps || !job.epochs,
             "--epochs takes the place of --steps; give only one, here or in --config");
  WG_REQUIRE(job.epochs.value_or(1) > 0, "--epochs must be above 0, got {}", job.epochs.value_or(1));
  WG_REQUIRE(!job.dpo_beta || job.objective_kind == ObjectiveKind::dpo,
             R"(--dpo-beta is for --objective dpo, on records with "chosen" and "rejected")");
  WG_REQUIRE(job.val_tokens.value_or(0) >= 0, "--val-tokens cannot be {}", job.val_tokens.value_or(0));
}

double default_rate(const OpenJob& open) {
  const ModelSource& model = open.model;
  if (model.lora) return open.is_dpo() ? 3e-5 : 3e-4;
  if (model.has_weights()) return open.is_dpo() ? 5e-6 : 5e-5;
  return rate_for_new_weights(model.spec);
}

optim::Schedule schedule_of(const Job& job) {
  const int64_t steps = job.steps.value_or(kDefaultSteps);
  return {.kind = job.schedule,
          .lr = job.lr.value_or(0),
          .steps = steps,
          .warmup = job.warmup.value_or(std::min<int64_t>(steps / 20, 1000)),
          .final_fraction = job.final_lr_fraction,
          .decay_fraction = job.decay_fraction};
}

/// None if the job's length is in steps.
std::optional<double> epochs_of(const OpenJob& open) {
  if (open.job.steps || open.job.epochs) return open.job.epochs;
  return open.model.has_weights() ? std::optional<double>(kDefaultEpochs) : std::nullopt;
}

/// The number of rows with which the job would get ample steps.
int64_t ample_rows(double epochs, int64_t batch) {
  return static_cast<int64_t>(std::ceil(double(kAmpleSteps * batch) / std::max(epochs, 1.0)));
}

/// 0 for all.
int64_t validation_examples(const OpenJob& open, const TrainingData& data) {
  const int64_t cap = open.job.val_tokens.value_or(0);
  // What was held out for this cap is read whole, however it packs.
  const bool fitted = open.job.val.empty() && open.division.value_or(Division()).held_out.by_content;
  if (cap == 0 || (fitted && data.validation_tokens().value_or(INT64_MAX) - 1 <= std::max(cap, open.seq_len)))
    return 0;
  return std::max<int64_t>(cap / open.seq_len, 1);
}

/// The steps of an epoch, if that is shorter than the run and than the usual time between validations.
std::optional<int64_t> short_epoch(const Job& job, const TrainingData& data) {
  const int64_t epoch = std::max<int64_t>(data.train().size() / job.batch, 1);
  return epoch < Job().val_every && epoch <= job.steps ? std::optional(epoch) : std::nullopt;
}

void settle_rhythm(OpenJob& open, const TrainingData& data) {
  constexpr int64_t kFewSteps = 30, kSaves = 10, kMostValidation = 10;
  Job& job = open.job;
  const std::optional<int64_t> epoch = short_epoch(job, data);
  if (!epoch || job.val_every.given() || data.validation() == nullptr) return;
  // Unless it would then take far longer to validate than to train.
  const int64_t cap = validation_examples(open, data), all = data.validation()->size();
  const int64_t least = (cap > 0 ? std::min(cap, all) : all) / (kMostValidation * job.batch);
  job.val_every = std::min<int64_t>(job.val_every, std::max(*epoch, least));
  // So that there are validated checkpoints to choose the best from.
  const int64_t steps = job.steps.value();
  if (!job.save_every.given() && steps >= kFewSteps)
    job.save_every = job.val_every *
                     std::clamp<int64_t>(steps / job.val_every / kSaves, 1, job.save_every / job.val_every);
}

/// What a step has to compute for each token, whatever it computes twice to save memory.
double useful_flops(const OpenJob& open) {
  MemoryPlan plain = outline_plan(open, Device::cpu(), 1);
  plain.job.micro_batch = 1;
  plain.job.precision = optim::parse_recipe("fp32");
  plain.job.recompute = Recompute::none;
  for (Group& group : plain.job.groups) group.grad_dtype = group.param_dtype = DType::fp32;
  return measure_pass(plain).flops_per_token;
}

void require_dropout(const OpenJob& open) {
  if (open.job.dropout == 0) return;
  const MemoryPlan bare{
      .job = {.model = open.model.spec, .dropout = open.job.dropout, .seq_len = open.seq_len}};
  WG_REQUIRE(measure_pass(bare).draws_random_numbers, "--dropout: the architecture '{}' has no dropout",
             open.model.spec.architecture().name);
}

}  // namespace

double rate_for_new_weights(const nn::ModelSpec& spec) {
  return std::min(3e-3, 0.4 / double(spec.outline()->head().weight().size(1)));
}

void require_trainable(const OpenJob& open) {
  require_settings(open.job);
  require_dropout(open);
  rule_settings(open.job);  // refuses bad ones
  schedule_of(open.job).validate();
  for (const ModelSource& companion : open.companions)
    WG_REQUIRE(companion.has_weights(), "a companion has no weights; give a run or a trained model's folder");
}

void settle_before_data(OpenJob& open) {
  Job& job = open.job;
  if (!job.lr) job.lr = default_rate(open);
  if (!job.precision) job.precision.emplace();
  if (!job.val_tokens) job.val_tokens = std::max((1 << 20) / open.seq_len, 20 * job.batch) * open.seq_len;
  if (open.division) return;
  open.division = {held_out_for(open)};
  if (const std::optional<double> epochs = epochs_of(open); epochs && open.fits_rows)
    open.division->least_rows = ample_rows(*epochs, job.batch.given() ? *job.batch : 1);
}

void settle_for_data(OpenJob& open, const TrainingData& data) {
  Job& job = open.job;
  job.seq_len = open.seq_len = data.seq_len();
  const int64_t rows = data.train().size();
  const std::optional<double> epochs = epochs_of(open);
  if (epochs && !job.batch.given())
    job.batch = std::clamp<int64_t>(rows / ample_rows(*epochs, 1), 1, job.batch);
  if (job.epochs) {
    job.steps = data.steps_for(*job.epochs);
  } else if (!job.steps) {
    job.steps =
        epochs ? std::clamp<int64_t>(kDefaultEpochs * rows / job.batch, 1, kDefaultSteps) : kDefaultSteps;
  }
  job.warmup = schedule_of(job).warmup;
  settle_rhythm(open, data);
}

Options trainer_options(const OpenJob& open, const TrainingData& data) {
  const Job& job = open.job;
  Options options{.schedule = schedule_of(job),
                  .batch = job.batch,
                  .rule = update_rule(job),
                  .optimizer = {.recipe = job.precision.value(),
                                .weight_decay = job.weight_decay,
                                .clip = job.clip,
                                .diagnostics = job.diagnostics,
                                .sharding = job.sharding()},
                  .seed = job.seed,
                  .val_every = job.val_every,
                  .val_examples = validation_examples(open, data),
                  .stop_after = job.stop_after.value_or(0),
                  .folder = job.out,
                  .save_every = job.save_every,
                  .keep = job.keep,
                  .tensorboard = job.tensorboard,
                  .model_facts = model_facts(open.model.spec, open.tokenizer.tokenizer),
                  .settings = rule_settings(job),
                  .cuda_graph = job.cuda_graph,
                  .profile = job.profile,
                  .log_every = job.log_every,
                  .flops_per_token = useful_flops(open),
                  .peak_flops = job.peak_tflops.value_or(0) * 1e12,
                  .on_step = job.on_step,
                  .on_gradients = job.on_gradients,
                  .trained_only = open.model.lora.has_value(),
                  .validates_first = job.val_every > 0 && short_epoch(job, data),
                  .most_blown_steps = kMostBlownSteps,
                  .job = job_facts(open, /*settled=*/true)};
  for (size_t i = 0; i < open.companions.size(); ++i) {
    if (const auto& checkpoint = open.companions[i].checkpoint)
      options.job[companion_fact(i)] = canonical(checkpoint->folder);
  }
  if (open.is_dpo() && !open.companions.empty()) {
    const ModelSource& reference = open.companions[0];
    options.job[kReferenceFact] =
        canonical(reference.checkpoint ? reference.checkpoint->folder : reference.folder);
  }
  if (open.end_of_turn) options.job[kEndOfTurnFact] = *open.end_of_turn;
  if (data.lacks_tokenizer()) options.job[kUnknownTokenizerFact] = "true";
  options.settings.merge(data.settings());
  options.settings["dropout"] = fmt::to_string(*job.dropout);
  // The model is the architecture's own, even where dropout or LoRA change its layers.
  options.model_facts[kCustomLayersFact] = kNoCustomLayers;
  // So that the command does not go on with such a run under its own objective.
  if (job.objective) options.model_facts["objective"] = "a program's own";
  if (open.is_dpo()) {
    options.model_facts["objective"] = "dpo";
    options.settings["dpo-beta"] = fmt::to_string(job.dpo_beta.value());
  }
  return options;
}

}  // namespace wg::train
