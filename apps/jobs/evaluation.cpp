// Job::evaluate()
#include <cmath>

#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/jobs/claims.h>
#include <widegrad/apps/jobs/generation.h>
#include <widegrad/apps/jobs/multiple_choice.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/jobs/preferences.h>
#include <widegrad/apps/run/text_cache.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/step_runner.h>
#include <widegrad/core/log.h>

namespace wg::train {
namespace {

/// None unless the files hold multiple-choice questions.
std::vector<data::Question> questions_of(const std::vector<data::DataFile>& files,
                                         const data::ReadOptions& options) {
  std::vector<data::Question> questions;
  const data::DataFile *with = nullptr, *without = nullptr;
  for (const data::DataFile& file : files) {
    (data::holds_questions(file, options) ? with : without) = &file;
    if (with == &file) std::ranges::move(data::read_questions(file, options), std::back_inserter(questions));
    WG_REQUIRE(with == nullptr || without == nullptr,
               "{} holds multiple-choice questions and {} does not; evaluate them one at a time",
               with->path.string(), without->path.string());
  }
  return questions;
}

/// A job's trained model, on its ranks.
class Evaluator {
 public:
  explicit Evaluator(const Job& job);

  Score on_files(const Paths& paths, const EvaluateChoice& choice);
  Score on_examples(const data::Dataset& examples);

 private:
  Score on_questions(const std::vector<data::Question>& questions);
  void fit_objective(const Paths& paths);
  Score::Matches draw_answers(const std::vector<data::Prompt>& prompts, std::optional<int64_t> max_tokens);
  void log(const data::EvaluationSet& set) const;
  /// For a set of that many examples.
  int64_t micro_batch(int64_t examples) const;
  JobModels build() const;
  bool first_rank() const { return communicator_->rank() == 0; }

  std::shared_ptr<dist::Communicator> communicator_;
  OpenJob open_;
  optim::Recipe recipe_;
};

Evaluator::Evaluator(const Job& job)
    : communicator_(job.machine.meet()), open_(job, OpenJob::Purpose::evaluate) {
  const std::optional<OpenCheckpoint>& checkpoint = open_.model.checkpoint;
  recipe_ =
      job.precision.value_or(checkpoint ? checkpoint->state.header().recipe : optim::parse_recipe("fp32"));
  if (!communicator_) communicator_ = job.machine.join();
  open_.agree_on_checkpoints(*communicator_);
  if (first_rank()) warn_of_wrong_tokenizer(open_.model, open_.own_tokenizer);
  open_.job.mix.clear();
  open_.job.dataset.reset();
}

int64_t Evaluator::micro_batch(int64_t examples) const {
  const Job& job = open_.job;
  const int64_t memory = job.machine.free_memory_per_rank(*communicator_);
  if (job.micro_batch) return *job.micro_batch;
  // Training with recomputation and no moments bounds what a forward pass takes.
  const bool sharded = job.zero == 3;
  MemoryPlan bound = outline_plan(open_, communicator_->device(), sharded ? communicator_->size() : 1);
  if (!open_.is_dpo()) bound.lora.reset();
  bound.job.groups.clear();
  bound.job.precision = recipe_;
  bound.job.optimizer = OptimizerKind::sgd;
  bound.job.momentum = 0;
  bound.job.recompute = Recompute::blocks;
  if (!sharded) bound.job.zero = 1;
  if (!sharded) bound.job.offload = false;
  return choose_micro_batch(bound, examples, memory);
}

JobModels Evaluator::build() const {
  const optim::Sharding sharding = open_.job.sharding();
  const DType dtype = recipe_.param_dtype;
  const Device device = communicator_->device();
  const auto& checkpoint = open_.model.checkpoint;
  // A run's groups may have chosen other dtypes, into which its weights have to come unrounded.
  const bool by_groups = checkpoint && checkpoint->state.header().recipe == recipe_ &&
                         checkpoint->manifest.settings.contains("group") &&
                         checkpoint->manifest.settings.at("group").find("param-dtype") != std::string::npos;
  const nn::LazyWeights lazy(sharding.zero == 3);
  JobModels models(open_.job, open_.model.build({.dtype = by_groups ? DType::fp32 : dtype, .device = device}),
                   open_.companions, dtype, device);
  if (by_groups) {
    for (const dist::ParameterSpec& saved : checkpoint->state.header().parameters)
      models.model->parameter(saved.name).keep_dtype(saved.dtype);
  }
  nn::use_wide_residual(*models.model, recipe_.residual == optim::ResidualDtype::fp32);
  if (sharding.zero == 3) {
    optim::shard_weights(detail::all_parameters(models.objective, *models.model), dtype, communicator_,
                         sharding.offload);
  } else if (by_groups) {
    models.model->to(dtype);
  }
  return models;
}

void Evaluator::log(const data::EvaluationSet& set) const {
  for (const std::string& warning : set.warnings) logging::warning("{}", warning);
  for (const std::string& note : set.notes) logging::info("{}", note);
  const std::optional<data::Packing> trained = open_.model.record.packing;
  if (trained && (trained == data::Packing::records) != set.records.has_value()) {
    logging::info("this is scored with --packing {}, and the run was trained with {}",
                  set.records ? "records" : "stream", set.records ? "stream" : "records");
  }
}

void Evaluator::fit_objective(const Paths& paths) {
  Job& job = open_.job;
  const bool pairs = data::look_at_records(paths, job.reading, data::Split::validation).preferences;
  if (pairs && !job.objective && !job.objective_kind && !has_reference(open_.model)) {
    if (first_rank())
      logging::info("the model has no reference for DPO, so it is scored on the chosen answers");
    job.objective_kind = ObjectiveKind::lm;
  }
  choose_objective(open_, pairs);
  if (open_.is_dpo()) open_reference(open_, OpenJob::Purpose::evaluate);
}

Score::Matches Evaluator::draw_answers(const std::vector<data::Prompt>& prompts,
                                       std::optional<int64_t> max_tokens) {
  nn::GenerateOptions greedy = {.sampling = {.temperature = 0}};
  for (const data::Prompt& each : prompts)
    greedy.max_tokens =
        std::max(greedy.max_tokens, std::ssize(open_.tokenizer.tokenizer.encode(each.expected.value())) + 2);
  greedy.max_tokens = max_tokens.value_or(greedy.max_tokens);
  open_.companions.clear();
  open_.job.objective = {};
  open_.job.objective_kind.reset();
  open_.job.batch = Job().batch;
  require_claims(open_.model, {nn::Claim::cache}, communicator_->device(), first_rank());
  const JobModels models = build();
  const int64_t memory = open_.job.machine.free_memory_per_rank(*communicator_);
  const Share share = share_of(std::ssize(prompts), *communicator_);
  NamedValues sums = sum_over_ranks(*communicator_, "generating", [&] {
    NamedValues own = {{"matches", 0}};
    optim::with_weights(models.model->parameters(), *communicator_, [&] {
      draw_replies(open_, *models.model, std::span(prompts).subspan(share.begin, share.size()), greedy,
                   memory, first_rank(),
                   [&](const Reply& reply) { own["matches"] += is_expected(reply) ? 1 : 0; });
    });
    return own;
  });
  return {std::ssize(prompts), sums["matches"] / double(prompts.size())};
}

Score Evaluator::on_files(const Paths& paths, const EvaluateChoice& choice) {
  WG_REQUIRE(choice.generate || !choice.max_tokens, "--tokens is for --generate");
  const data::ReadOptions asked = open_.job.reading;
  const std::vector<data::DataFile> files = open_.read_as_trained(paths, first_rank());
  if (const auto questions = questions_of(files, asked); !questions.empty()) {
    WG_REQUIRE(!choice.generate,
               "--generate: multiple-choice questions are scored by their choices; leave the flag out");
    return on_questions(questions);
  }
  fit_objective(paths);
  TemporaryText store(*communicator_);
  const data::EvaluationSet set = data::Sources::read_for_evaluation(
      data::name_paths(paths), files, open_.token_options(), open_.source_options(&store));
  if (first_rank()) log(set);
  std::vector<data::Prompt> prompts;
  // The records' faults have been logged.
  if (choice.generate) logging::detail::quietly([&] { prompts = prompts_of(open_, files); });
  Score score = on_examples(*set.data);
  score.tokens_left_out = set.tokens_left_out;
  if (open_.is_dpo()) score.pairs = set.data->size();
  if (choice.generate) score.matches = draw_answers(prompts, choice.max_tokens);
  return score;
}

Score Evaluator::on_examples(const data::Dataset& examples) {
  WG_REQUIRE(examples.size() > 0, "evaluate: the data set has no examples");
  // An objective may read their fields.
  if (open_.job.objective) open_.job.dataset = {std::shared_ptr<void>(), &examples};
  require_claims(open_, examples, {}, *communicator_);
  const int64_t rows = micro_batch(examples.size());
  const JobModels models = build();
  // Only a pass with gradients can tell a mean of the parameters from that of a constant.
  Objective unchecked = models.objective;
  unchecked.sum = [&](const data::Batch& batch) { return models.objective.sum(batch).detach(); };
  const Evaluation result =
      train::evaluate(*models.model, unchecked, examples, *communicator_, {.micro_batch = rows});
  WG_REQUIRE(result.count > 0, "--data: every target in a whole window belongs to a prompt; lower --seq-len");
  WG_ENSURE(std::isfinite(result.loss),
            "the loss is not finite in {}; check the weights, or try --precision fp32", recipe_.param_dtype);
  return {.loss = result.loss, .targets = result.targets, .named = result.named, .first_rank = first_rank()};
}

Score Evaluator::on_questions(const std::vector<data::Question>& questions) {
  // A job that trains on chats may well be scored on questions.
  WG_REQUIRE(open_.job.chat_format.empty() || !open_.job.out.empty(),
             "--chat-format: multiple-choice questions are scored as plain text; leave the flag out");
  require_claims(open_.model, {}, communicator_->device(), first_rank());
  const int64_t rows = micro_batch(std::ssize(questions));
  const JobModels models = build();
  // Only the longest questions pay for a long context, so by default they get all that the model knows.
  const int64_t max_length = open_.job.seq_len.value_or(
      std::min(open_.model.record.known_positions.value_or(INT64_MAX), models.model->context_length()));
  const ChoiceResult result =
      evaluate_choices(*models.model, open_.tokenizer.tokenizer, questions, *communicator_,
                       {max_length, std::min<int64_t>(rows, INT32_MAX) * open_.seq_len});
  return {.loss = result.loss,
          .targets = result.targets,
          .choices = {{std::ssize(questions), result.accuracy, result.accuracy_norm}},
          .first_rank = first_rank()};
}

}  // namespace

Score Job::evaluate(const Paths& paths, const EvaluateChoice& choice) const {
  return Evaluator(*this).on_files(paths, choice);
}

Score Job::evaluate(const data::Dataset& examples) const {
  WG_REQUIRE(objective_kind != ObjectiveKind::dpo,
             "DPO takes its pairs from files; give evaluate() their paths");
  return Evaluator(*this).on_examples(examples);
}

}  // namespace wg::train
