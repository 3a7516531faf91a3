// widegrad sample

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/prompt.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/core/json.h>

namespace wg::cli {
namespace {

class SampleCommand : public Command {
 public:
  void declare(Flags& flags) override {
    nn::Sampling& sampling = options_.sampling;
    flags.add("--model DIR|RUN", model_, "A Hugging Face folder or a run")->required();
    flags.add("--prompt TEXT", prompt_, "The text to continue (default: none)");
    flags.add("--tokens N", options_.max_tokens, "The most tokens to add", at_least(0));
    flags.add("--temperature X", sampling.temperature, "0 always takes the likeliest token", at_least(0));
    flags.add("--top-k N", sampling.top_k, "Draw among this many likeliest tokens; 0 for all", at_least(0));
    flags.add("--top-p X", sampling.top_p, "Draw among the likeliest that reach this probability",
              between(0, 1));
    flags.add("--seed N", options_.seed, "For the draws");
    flags.add("--tokenizer DIR", tokenizer_,
              "A folder with tokenizer.json (default: the model's, else bytes)");
    flags.add("--precision NAME", precision_.precision, "A recipe, for its weights' dtype");
    machine_.declare(flags, false);
    flags.add("--json", json_, "Print the prompt, the new text and its ids as JSON, at the end");
  }

  int run() override {
    const train::ModelSource source = train::ModelSource::open_trained(model_);
    auto [tokenizer, prompt, options] = prepare_prompt(source, tokenizer_, prompt_, options_);
    nn::Gpt model = source.build({.dtype = precision_.recipe().param_dtype, .device = machine_.select()});

    if (json_) {
      const std::vector<int32_t> ids = nn::generate(model, prompt, options);
      print(Json::object({{"prompt", prompt_}, {"text", tokenizer.decode(ids)}, {"ids", ids}}).line() + "\n");
      return 0;
    }
    // The prompt waits for the first token, so that a failure prints nothing.
    std::string pending = prompt_;
    data::StreamDecoder decoder(tokenizer);
    options.on_token = [&](int32_t id) {
      print(pending + decoder.push(id));
      pending.clear();
      return true;
    };
    nn::generate(model, prompt, options);
    print(pending + decoder.finish() + "\n");
    return 0;
  }

 private:
  std::filesystem::path model_;
  std::optional<std::filesystem::path> tokenizer_;
  std::string prompt_;
  nn::GenerateOptions options_;
  RecipeFlags precision_{"fp32"};
  MachineFlags machine_;
  bool json_ = false;
};

const Registration<SampleCommand> kSampleCommand(
    {.name = "sample",
     .position = 30,
     .summary = "Continue a prompt",
     .examples = R"(  widegrad sample --model runs/book --prompt "Once"
  widegrad sample --model gpt2/ --prompt "The capital of France is" --tokens 20 --temperature 0)"});

}  // namespace
}  // namespace wg::cli
