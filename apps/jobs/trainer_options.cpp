#include <algorithm>

#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/jobs/trainer_options.h>
#include <widegrad/apps/train/model_facts.h>

namespace wg::train {
namespace {

constexpr int64_t kDefaultSteps = 1000;

void require_sound(const Job& job) {
  WG_REQUIRE(!job.out.empty(), "the job needs `out`, a folder for its run");
  WG_REQUIRE(job.data.empty() != (job.dataset == nullptr), "the job needs either `data` or a `dataset`");
  WG_REQUIRE(job.dataset ? job.val.empty() && job.mix.empty() : !job.val_dataset,
             "`val` and `mix` go with the job's `data`, and `val_dataset` with its `dataset`");
  WG_REQUIRE(job.batch >= 1 && job.batch <= Options::kMaxBatch, "--batch must be from 1 to {}, got {}",
             Options::kMaxBatch, job.batch);
  WG_REQUIRE(job.dropout >= 0 && job.dropout < 1, "--dropout must be below 1 and at least 0, got {}",
             job.dropout);
  WG_REQUIRE(
      !job.cuda_graph || !(job.profile || job.detect_anomalies),
      "--cuda-graph cannot go with --profile or --detect-anomalies, which wait for each kernel; drop one");
  WG_REQUIRE(!job.steps || !job.epochs,
             "--epochs takes the place of --steps; give only one, here or in --config");
  WG_REQUIRE(job.epochs.value_or(1) > 0, "--epochs must be above 0, got {}", job.epochs.value_or(1));
  WG_REQUIRE(job.val_tokens.value_or(0) >= 0, "--val-tokens cannot be {}", job.val_tokens.value_or(0));
}

double default_rate(const OpenJob& open) {
  const ModelSource& model = open.model;
  if (is_own_model(open) && model.record.lr) return *model.record.lr;
  if (model.lora) return 3e-4;
  if (model.has_weights()) return 5e-5;
  return std::min(3e-3, 0.4 / double(model.spec.outline()->head().weight().size(1)));
}

int64_t validation_examples(const Job& job, int64_t seq_len) {
  if (!job.val_tokens) return std::max((1 << 20) / seq_len, 20 * job.batch);
  return *job.val_tokens == 0 ? 0 : std::max<int64_t>(*job.val_tokens / seq_len, 1);
}

/// What a step has to compute for each token, whatever it computes twice to save memory.
double useful_flops(const OpenJob& open) {
  MemoryPlan plain = outline_plan(open, Device::cpu(), 1);
  plain.job.micro_batch = 1;
  plain.job.precision = optim::parse_recipe("fp32");
  plain.job.recompute = Recompute::none;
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

bool is_own_model(const OpenJob& open) {
  std::error_code ignored;
  return open.model.checkpoint && std::filesystem::equivalent(open.model.folder, open.job.out, ignored);
}

optim::Schedule schedule_of(const OpenJob& open, int64_t steps) {
  const Job& job = open.job;
  const optim::Schedule schedule{.kind = job.schedule,
                                 .lr = job.lr ? *job.lr : default_rate(open),
                                 .steps = steps,
                                 .warmup = job.warmup.value_or(std::min<int64_t>(steps / 20, 1000)),
                                 .final_fraction = job.final_lr_fraction,
                                 .decay_fraction = job.decay_fraction};
  schedule.validate();
  return schedule;
}

Options trainer_options(const OpenJob& open) {
  const Job& job = open.job;
  require_sound(job);
  require_dropout(open);
  matrix_rule(job);  // refuses its settings
  for (const ModelSource& companion : open.companions)
    WG_REQUIRE(companion.has_weights(), "a companion has no weights; give a run or a trained model's folder");
  Options options{.schedule = schedule_of(open, job.steps.value_or(kDefaultSteps)),
                  .batch = job.batch,
                  .rule = update_rule(job),
                  .optimizer = {.recipe = job.precision.value_or(optim::Recipe()),
                                .weight_decay = job.weight_decay,
                                .clip = job.clip,
                                .diagnostics = job.diagnostics,
                                .sharding = job.sharding},
                  .seed = job.seed,
                  .val_every = job.val_every,
                  .val_examples = validation_examples(job, open.seq_len),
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
                  .trained_only = open.model.lora.has_value()};
  options.settings["dropout"] = fmt::to_string(job.dropout);
  // The model is the architecture's own, even where dropout or LoRA change its layers.
  options.model_facts[kCustomLayersFact] = kNoCustomLayers;
  // So that the command does not go on with such a run under its own objective.
  if (job.objective) options.model_facts["objective"] = "a program's own";
  return options;
}

}  // namespace wg::train
