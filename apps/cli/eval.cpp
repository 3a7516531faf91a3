// widegrad eval
#include <cmath>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/data_flags.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/cli/train_data.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/jobs/multiple_choice.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/run/text_cache.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/token_loss.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::cli {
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

/// `more` are further keys of the JSON.
void print_loss(double loss, int64_t targets, bool as_json, Json::Members more) {
  const double perplexity = std::exp(loss);
  more.insert(more.begin(), {{"loss", loss}, {"perplexity", perplexity}, {"tokens", targets}});
  if (as_json) return print_json(more);
  print(fmt::format("loss {:.4f}, perplexity {:.3f}, over {}\n", loss, perplexity,
                    format_count(targets, "token")));
}

}  // namespace

int run_eval(Flags& flags) {
  ModelFlags model_flags;
  std::vector<std::filesystem::path> paths;
  std::optional<std::filesystem::path> tokenizer_path;
  std::optional<int64_t> asked_seq_len, micro_batch;
  std::optional<std::string> precision;
  DataFlags reading;
  PackingFlag packing;
  MachineFlags machine;
  optim::Sharding sharding;
  bool as_json = false;
  model_flags.declare(flags);
  flags
      .add("--data PATH...", paths,
           "Text, records, token files, multiple-choice questions, or folders of them")
      ->required();
  reading.declare(flags);
  packing.declare(flags);
  flags.add_config();
  flags.add("--seq-len T", asked_seq_len, "Tokens per window (default: the run's, or the context up to 1024)",
            between(1, nn::GptConfig::kMaxContextLength));
  flags.add("--tokenizer DIR", tokenizer_path, kTokenizerHelp);
  flags.add("--precision NAME", precision,
            "A recipe, for its weights' dtype (default: the run's, else fp32)");
  flags.add("--micro-batch N", micro_batch, "Windows per forward pass (default: what fits)", at_least(1));
  machine.declare(flags, true);
  flags.add("--zero N", sharding.zero, "With 3, shard the weights over the ranks", between(1, 3));
  flags.add("--offload", sharding.offload, "With --zero 3, keep those shards in pinned host memory");
  flags.add("--json", as_json, "Print the result as JSON");
  flags.parse({"widegrad eval --model runs/book --data sequel.txt",
               "widegrad eval --model gpt2/ --data hellaswag_val.jsonl",
               "widegrad eval --model gpt2/ --data val.bin --seq-len 1024 --ranks 4 --json"});

  WG_REQUIRE(!sharding.offload || sharding.zero == 3,
             "--offload: eval has only weights, which take --zero 3");
  train::ModelSource source = model_flags.open();
  const int64_t seq_len = fit_seq_len(source, asked_seq_len ? asked_seq_len : source.trained_seq_len());
  train::TokenizerSource tokenizer = source.tokenizer(tokenizer_path);
  const train::TokenizerSource own_tokenizer = tokenizer;
  reading.set_up_chat(source, tokenizer);
  const optim::Recipe recipe = !precision && source.checkpoint
                                   ? source.checkpoint->state.header().recipe
                                   : RecipeFlags{precision.value_or("fp32")}.recipe();
  if (machine.starts_ranks()) return machine.supervise();
  const std::shared_ptr<dist::Communicator> communicator = machine.join();
  const Device device = communicator->device();
  source.agree_on_checkpoint(*communicator);
  if (communicator->rank() == 0) warn_of_wrong_tokenizer(source, own_tokenizer);

  const std::vector<data::DataFile> files =
      data::find_data_files(paths, {}, reading.options(), data::Split::validation);
  const std::vector<data::Question> questions = questions_of(files, reading.options());
  WG_REQUIRE(questions.empty() || !reading.has_chat_format(),
             "--chat-format: multiple-choice questions are scored as plain text; leave the flag out");
  train::TemporaryText store(*communicator);
  data::EvaluationSet set;
  if (questions.empty()) {
    set = data::Sources::read_for_evaluation(data::name_paths(paths), files,
                                             {seq_len, source.spec.vocab_size(), tokenizer.tokenizer},
                                             {.reading = reading.options(),
                                              .store = &store,
                                              .packing = packing.packing(),
                                              .shares_rows = source.spec.outline()->supports_documents()});
    const train::Facts settings = source.checkpoint ? source.checkpoint->manifest.settings : train::Facts();
    const std::string used = set.records ? "records" : "stream";
    if (settings.contains("packing") && settings.at("packing") != used) {
      set.notes.push_back(fmt::format("this is scored with --packing {}, and the run was trained with {}",
                                      used, excerpt(settings.at("packing"))));
    }
  }
  if (communicator->rank() == 0) {
    for (const std::string& warning : set.warnings) logging::warning("{}", warning);
    for (const std::string& note : set.notes) logging::info("{}", note);
  }
  const int64_t memory = machine.free_memory_per_rank(*communicator);
  const nn::LazyWeights lazy(sharding.zero == 3);
  const auto model = source.build({.dtype = recipe.param_dtype, .device = device});
  if (sharding.zero == 3)
    optim::shard_weights(model->parameters(), recipe.param_dtype, communicator, sharding.offload);
  // Training with recomputation and no moments bounds what a forward pass takes.
  const int64_t rows =
      micro_batch ? *micro_batch
                  : train::choose_micro_batch({.model = source.spec,
                                               .recipe = recipe,
                                               .ranks = sharding.zero == 3 ? communicator->size() : 1,
                                               .moments = 0,
                                               .seq_len = seq_len,
                                               .device = device,
                                               .recompute = true,
                                               .sharding = sharding.zero == 3 ? sharding : optim::Sharding()},
                                              set.data ? set.data->size() : std::ssize(questions), memory);
  if (!questions.empty()) {
    // Only the longest questions pay for a long context, so by default they get all that the model knows.
    const int64_t max_length =
        asked_seq_len ? seq_len
                      : std::min(source.known_positions().value_or(INT64_MAX), model->context_length());
    const train::ChoiceResult result =
        train::evaluate_choices(*model, tokenizer.tokenizer, questions, *communicator,
                                {max_length, std::min<int64_t>(rows, INT32_MAX) * seq_len});
    if (communicator->rank() > 0) return 0;
    if (!as_json)
      print(fmt::format("accuracy {:.4f}, accuracy_norm {:.4f}, over {}\n", result.accuracy,
                        result.accuracy_norm, format_count(std::ssize(questions), "question")));
    print_loss(result.loss, result.targets, as_json,
               {{"accuracy", result.accuracy},
                {"accuracy_norm", result.accuracy_norm},
                {"questions", std::ssize(questions)}});
    return 0;
  }
  const train::Evaluation result =
      train::evaluate(*model, train::token_loss(*model), *set.data, *communicator, {.micro_batch = rows});
  WG_REQUIRE(result.targets > 0,
             "--data: every target in a whole window belongs to a prompt; lower --seq-len");
  WG_ENSURE(std::isfinite(result.loss),
            "the loss is not finite in {}; check the weights, or try --precision fp32", recipe.param_dtype);
  if (communicator->rank() == 0)
    print_loss(result.loss, result.targets, as_json, {{"tokens_left_out", set.tokens_left_out}});
  return 0;
}

}  // namespace wg::cli
