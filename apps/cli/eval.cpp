// widegrad eval
#include <cmath>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/data/token_dataset.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/plan.h>
#include <widegrad/core/format.h>
#include <widegrad/core/json.h>

namespace wg::cli {
namespace {

class EvalCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--model DIR|RUN", model_, "A Hugging Face folder or a run")->required();
    flags.add("--data PATH...", data_, "Text, JSON Lines, token files, or folders of them")->required();
    flags.add("--seq-len T", seq_len_, "Tokens per window (default: the run's, or the context up to 1024)",
              between(1, nn::GptConfig::kMaxContextLength));
    flags.add("--tokenizer DIR", tokenizer_,
              "A folder with tokenizer.json (default: the model's, else bytes)");
    flags.add("--precision NAME", precision_,
              "A recipe, for its weights' dtype (default: the run's, else fp32)");
    flags.add("--micro-batch N", micro_batch_, "Windows per forward pass (default: what fits)", at_least(1));
    machine_.declare(flags, true);
    flags.add("--json", json_, "Print the result as JSON");
  }

  int run() override {
    train::ModelSource source = train::ModelSource::open_trained(model_);
    const int64_t seq_len = fit_seq_len(source, seq_len_);
    const train::TokenizerSource tokenizer = source.tokenizer(tokenizer_);
    const optim::Recipe recipe = !precision_ && source.checkpoint
                                     ? source.checkpoint->state.header().recipe
                                     : RecipeFlags{precision_.value_or("fp32")}.recipe();
    if (machine_.starts_ranks()) return machine_.supervise();
    const std::shared_ptr<dist::Communicator> communicator = machine_.join();
    const Device device = communicator->device();
    source.agree_on_checkpoint(*communicator);
    if (communicator->rank() == 0) warn_of_wrong_tokenizer(source, tokenizer);

    const data::TokenDataset data(data_, {seq_len, source.config.vocab_size, tokenizer.tokenizer});
    nn::Gpt model = source.build({.dtype = recipe.param_dtype, .device = device});
    // Training with recomputation and no moments bounds what a forward pass takes.
    const int64_t fitting =
        train::choose_micro_batch({.model = source.config,
                                   .recipe = recipe,
                                   .moments = 0,
                                   .seq_len = seq_len,
                                   .device = device,
                                   .recompute = true},
                                  data.size(), usable_memory(device, machine_.ranks.value_or(1)));
    const auto loss = [&](const data::Batch& batch) {
      return model.loss(batch.inputs, batch.targets, Reduction::sum);
    };
    const train::Evaluation result =
        train::evaluate(model, loss, data, *communicator, {.micro_batch = micro_batch_.value_or(fitting)});
    WG_REQUIRE(result.targets > 0,
               "--data: every target in a whole window belongs to a prompt; lower --seq-len");
    WG_ENSURE(std::isfinite(result.loss),
              "the loss is not finite in {}; check the weights, or try --precision fp32", recipe.param_dtype);
    if (communicator->rank() == 0) print_result(result);
    return 0;
  }

 private:
  void print_result(const train::Evaluation& result) const {
    const double perplexity = std::exp(result.loss);
    const Json json =
        Json::object({{"loss", result.loss}, {"perplexity", perplexity}, {"tokens", result.targets}});
    print(json_ ? json.line() + "\n"
                : fmt::format("loss {:.4f}, perplexity {:.3f}, over {}\n", result.loss, perplexity,
                              format_count(result.targets, "token")));
  }

  std::filesystem::path model_;
  std::vector<std::filesystem::path> data_;
  std::optional<std::filesystem::path> tokenizer_;
  std::optional<int64_t> seq_len_, micro_batch_;
  std::optional<std::string> precision_;
  MachineFlags machine_;
  bool json_ = false;
};

const Registration<EvalCommand> kEvalCommand(
    {.name = "eval",
     .position = 20,
     .summary = "Measure a model's loss and perplexity on data",
     .examples = R"(  widegrad eval --model runs/book --data sequel.txt
  widegrad eval --model gpt2/ --data val.bin --seq-len 1024 --ranks 4 --json)"});

}  // namespace
}  // namespace wg::cli
