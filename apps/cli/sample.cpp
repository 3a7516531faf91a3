// widegrad sample
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/prompt.h>
#include <widegrad/apps/cli/shared_flags.h>

namespace wg::cli {

int run_sample(Flags& flags) {
  ModelFlags model_flags;
  std::optional<std::filesystem::path> tokenizer_path;
  std::string text;
  nn::GenerateOptions asked;
  RecipeFlags precision{"fp32"};
  MachineFlags machine;
  bool json = false, no_cache = false;
  nn::Sampling& sampling = asked.sampling;
  model_flags.declare(flags);
  flags.add("--prompt TEXT", text, "The text to continue (default: none)");
  flags.add("--tokens N", asked.max_tokens, "The most tokens to add", at_least(0));
  flags.add("--temperature X", sampling.temperature, "0 always takes the likeliest token", at_least(0));
  flags.add("--top-k N", sampling.top_k, "Draw among this many likeliest tokens; 0 for all", at_least(0));
  flags.add("--top-p X", sampling.top_p, "Draw among the likeliest that reach this probability",
            between(0, 1));
  flags.add("--seed N", asked.seed, "For the draws");
  flags.add("--tokenizer DIR", tokenizer_path, kTokenizerHelp);
  flags.add("--precision NAME", precision.precision, "A recipe, for its weights' dtype");
  flags.add("--no-cache", no_cache, "Run the whole text for each token, to check a model's KV cache");
  machine.declare(flags, false);
  flags.add("--json", json, "Print the prompt, the new text and its ids as JSON, at the end");
  flags.parse(
      {R"(widegrad sample --model runs/book --prompt "Once")",
       R"(widegrad sample --model gpt2/ --prompt "The capital of France is" --tokens 20 --temperature 0)"});

  asked.use_cache = !no_cache;
  const train::ModelSource source = model_flags.open();
  auto [tokenizer, prompt, options] = prepare_prompt(source, tokenizer_path, text, asked);
  const auto model = source.build({.dtype = precision.recipe().param_dtype, .device = machine.select()});

  if (json) {
    const std::vector<int32_t> ids = nn::generate(*model, prompt, options);
    print_json({{"prompt", text}, {"text", tokenizer.decode(ids)}, {"ids", ids}});
    return 0;
  }
  // The prompt waits for the first token, so that a failure prints nothing.
  std::string pending = text;
  data::StreamDecoder decoder(tokenizer);
  options.on_token = [&](int32_t id) {
    print(pending + decoder.push(id));
    pending.clear();
    return true;
  };
  nn::generate(*model, prompt, options);
  print(pending + decoder.finish() + "\n");
  return 0;
}

}  // namespace wg::cli
