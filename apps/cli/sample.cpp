// widegrad sample
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/prompt.h>

namespace wg::cli {

int run_sample(Flags& flags) {
  ModelFlags model_flags;
  std::optional<std::filesystem::path> tokenizer_path;
  std::string text;
  GenerateFlags generate;
  MachineFlags machine;
  bool json = false;
  model_flags.declare(flags);
  flags.add("--prompt TEXT", text, "The text to continue (default: none)");
  generate.declare(flags);
  flags.add("--tokenizer DIR", tokenizer_path, kTokenizerHelp);
  machine.declare(flags, false);
  flags.add("--json", json, "Print the prompt, the new text and its ids as JSON, at the end");
  flags.parse(
      {R"(widegrad sample --model runs/book --prompt "Once")",
       R"(widegrad sample --model gpt2/ --prompt "The capital of France is" --tokens 20 --temperature 0)"});

  const train::ModelSource source = model_flags.open();
  auto [tokenizer, prompt, options, place] = prepare_prompt(source, tokenizer_path, text, generate.asked());
  const auto model = generate.build(source, machine.select());

  if (json) {
    const std::vector<int32_t> ids = nn::generate(*model, prompt, options);
    print_json({{"prompt", text}, {"text", tokenizer.decode(ids, place)}, {"ids", ids}});
    return 0;
  }
  // The prompt waits for the first token, so that a failure prints nothing.
  std::string pending = text;
  data::StreamDecoder decoder(tokenizer, place);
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
