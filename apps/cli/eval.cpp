// widegrad eval
#include <cmath>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/data_flags.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/cli/train_data.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/plan.h>
#include <widegrad/apps/train/text_cache.h>
#include <widegrad/apps/train/token_loss.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::cli {

int run_eval(Flags& flags) {
  std::filesystem::path folder;
  std::vector<std::filesystem::path> paths;
  std::optional<std::filesystem::path> tokenizer_path;
  std::optional<int64_t> asked_seq_len, micro_batch;
  std::optional<std::string> precision;
  DataFlags reading;
  PackingFlag packing;
  MachineFlags machine;
  bool as_json = false;
  flags.add("--model DIR|RUN", folder, "A Hugging Face folder or a run")->required();
  flags.add("--data PATH...", paths, "Text, records, token files, or folders of them")->required();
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
  flags.add("--json", as_json, "Print the result as JSON");
  flags.parse({"widegrad eval --model runs/book --data sequel.txt",
               "widegrad eval --model gpt2/ --data val.bin --seq-len 1024 --ranks 4 --json"});

  train::ModelSource source = train::ModelSource::open_trained(folder);
  const int64_t seq_len = fit_seq_len(source, asked_seq_len);
  const train::TokenizerSource tokenizer = source.tokenizer(tokenizer_path);
  const optim::Recipe recipe = !precision && source.checkpoint
                                   ? source.checkpoint->state.header().recipe
                                   : RecipeFlags{precision.value_or("fp32")}.recipe();
  if (machine.starts_ranks()) return machine.supervise();
  const std::shared_ptr<dist::Communicator> communicator = machine.join();
  const Device device = communicator->device();
  source.agree_on_checkpoint(*communicator);
  if (communicator->rank() == 0) warn_of_wrong_tokenizer(source, tokenizer);

  train::TemporaryText store(*communicator);
  const data::EvaluationSet set =
      data::Sources::for_evaluation(paths, {seq_len, source.spec.vocab_size(), tokenizer.tokenizer},
                                    {.reading = reading.options(),
                                     .store = &store,
                                     .packing = packing.packing(),
                                     .shares_rows = source.spec.outline()->supports_documents()});
  const data::Dataset& data = *set.data;
  if (communicator->rank() == 0) {
    for (const std::string& warning : set.warnings) logging::warning("{}", warning);
    for (const std::string& note : set.notes) logging::info("{}", note);
  }
  const auto model = source.build({.dtype = recipe.param_dtype, .device = device});
  // Training with recomputation and no moments bounds what a forward pass takes.
  const int64_t fitting =
      train::choose_micro_batch({.model = source.spec,
                                 .recipe = recipe,
                                 .moments = 0,
                                 .seq_len = seq_len,
                                 .device = device,
                                 .recompute = true},
                                data.size(), usable_memory(device, machine.ranks.value_or(1)));
  const train::LossFunction loss = train::token_loss(*model);
  const train::Evaluation result =
      train::evaluate(*model, loss, data, *communicator, {.micro_batch = micro_batch.value_or(fitting)});
  WG_REQUIRE(result.targets > 0,
             "--data: every target in a whole window belongs to a prompt; lower --seq-len");
  WG_ENSURE(std::isfinite(result.loss),
            "the loss is not finite in {}; check the weights, or try --precision fp32", recipe.param_dtype);
  if (communicator->rank() > 0) return 0;
  const double perplexity = std::exp(result.loss);
  if (as_json)
    print_json({{"loss", result.loss},
                {"perplexity", perplexity},
                {"tokens", result.targets},
                {"tokens_left_out", set.tokens_left_out}});
  if (!as_json)
    print(fmt::format("loss {:.4f}, perplexity {:.3f}, over {}\n", result.loss, perplexity,
                      format_count(result.targets, "token")));
  return 0;
}

}  // namespace wg::cli
