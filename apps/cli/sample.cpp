// widegrad sample
#include <utility>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>

namespace wg::cli {

int run_sample(Flags& flags) {
  JobFlags shared(flags);
  std::string prompt;
  nn::GenerateOptions options;
  bool json = false;
  shared.add_trained_model();
  flags.add("--prompt TEXT", prompt, "The text to continue (default: none)");
  shared.add_generation(options);
  shared.add_tokenizer();
  shared.add_device();
  flags.add("--json", json, "Print the prompt, the new text and its ids as JSON, at the end");
  shared.parse(
      {R"(widegrad sample --model runs/book --prompt "Once")",
       R"(widegrad sample --model gpt2/ --prompt "The capital of France is" --tokens 20 --temperature 0)"});

  if (json) {
    const train::Sample sample = shared.job.sample(prompt, options);
    print_json({{"prompt", prompt}, {"text", sample.text}, {"ids", sample.ids}});
    return 0;
  }
  // The prompt waits for the first token, so that a failure prints nothing.
  std::string pending = prompt;
  shared.job.sample(prompt, options,
                    [&](std::string_view piece) { print(std::exchange(pending, "").append(piece)); });
  print("\n");
  return 0;
}

}  // namespace wg::cli
