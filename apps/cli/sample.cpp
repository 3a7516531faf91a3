// widegrad sample
#include <utility>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>

namespace wg::cli {
namespace {

void print_reply(const train::Reply& reply) {
  Json::Members members = {
      {"prompt", reply.prompt}, {"text", reply.text}, {"ids", reply.ids}, {"stopped", reply.stopped}};
  if (reply.expected) members.emplace_back("expected", *reply.expected);
  print_json(members);
}

}  // namespace

int run_sample(Flags& flags) {
  JobFlags shared(flags);
  std::optional<std::string> given;
  train::Paths paths;
  nn::GenerateOptions options;
  bool json = false;
  shared.add_trained_model();
  flags.add("--prompt TEXT", given, "The text to continue (default: none)");
  flags.add("--data PATH...", paths,
            "In place of that: answer each record's prompt or chat, as one line of JSON");
  shared.add_reading();
  flags.add_converted("--batch N", nn::BatchOptions().most_texts, "How many of those to draw for at once",
                      between(1, 1 << 16), [&](int64_t count) { shared.job.batch = count; });
  flags.add_config();
  shared.add_generation(options);
  shared.add_tokenizer();
  shared.add_device();
  flags.add("--json", json, "Print the prompt, the new text and its ids as JSON, at the end");
  shared.parse(
      {R"(widegrad sample --model runs/book --prompt "Once")",
       R"(widegrad sample --model gpt2/ --prompt "The capital of France is" --tokens 20 --temperature 0)",
       "widegrad sample --model runs/chat --data questions.jsonl --temperature 0"});

  WG_REQUIRE(!given || paths.empty(), "sample: give either --prompt or --data");
  if (!paths.empty()) {
    shared.job.answer(paths, options, print_reply);
    return 0;
  }
  WG_REQUIRE(shared.job.chat_format.empty(),
             "--chat-format is for --data; `widegrad chat` answers a question that is typed");
  const std::string prompt = given.value_or("");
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
