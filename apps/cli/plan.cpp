// widegrad plan
#include <charconv>
#include <map>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/jobs/chat_setup.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

/// A number of bytes, or one with a unit such as MiB or GB.
int64_t parse_memory(const std::string& text) {
  const std::map<std::string_view, double> units = {
      {"", 1},     {"B", 1},    {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40},
      {"kB", 1e3}, {"KB", 1e3}, {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12}};
  double number = 0;
  std::string_view rest(std::from_chars(text.data(), text.data() + text.size(), number).ptr);
  if (rest.starts_with(' ')) rest.remove_prefix(1);
  const double bytes = units.contains(rest) ? number * units.at(rest) : 0;
  WG_REQUIRE(bytes >= 1 && bytes < 0x1p62, "--memory {}: give a size such as 24GiB, 80GB or 512MiB",
             excerpt(text));
  return static_cast<int64_t>(bytes);
}

}  // namespace

int run_plan(Flags& flags) {
  std::string model, chat_format, device = "auto";
  std::optional<std::string> memory;
  std::optional<int64_t> seq_len;
  train::PlanRequest request;
  RecipeFlags recipe;
  RuleFlags rule;
  LoraFlags lora;
  bool repeatable = false, json = false;
  flags.add("--model PRESET|DIR", model, "A preset, a Hugging Face folder or a run")->required();
  lora.declare(flags);
  flags.add("--chat-format NAME|FILE", chat_format,
            "A chat format, for the tokens that it adds to the model");
  recipe.declare(flags);
  flags.add("--ranks N", request.ranks, "Over how many ranks the optimizer is sharded", between(1, 1 << 20));
  flags.add("--seq-len T", seq_len, "Tokens per sequence (default: the model's context, up to 1024)",
            between(1, nn::GptConfig::kMaxContextLength));
  flags.add("--micro-batch N", request.micro_batch, "Sequences per forward pass", between(1, 1 << 24));
  declare_recompute(flags, request.recompute, request.recompute_activations);
  flags.add("--deterministic", repeatable, "With attention's repeatable algorithm on a GPU");
  declare_sharding(flags, request.sharding);
  rule.declare_name(flags);
  flags.add("--memory SIZE", memory,
            "Say whether it fits in this much, such as 24GiB, and which flags would make it");
  flags.add("--device NAME", device, "The kind of device; it need not be here",
            one_of({"auto", "cpu", "cuda"}));
  flags.add("--json", json, "Print the plan as JSON");
  flags.parse(
      {"widegrad plan --model gpt2-xl --ranks 8 --micro-batch 4",
       "widegrad plan --model Llama-3-8B/ --seq-len 2048 --memory 24GiB",
       "widegrad plan --model Llama-3-8B/ --lora-rank 16 --seq-len 2048 --recompute",
       "widegrad plan --model Llama-3.2-1B/ --precision bf16-split --seq-len 4096 --recompute --json"});
  set_deterministic(repeatable);

  const std::optional<int64_t> room = memory ? std::optional(parse_memory(*memory)) : std::nullopt;
  train::ModelSource source = train::ModelSource::open(model);
  request.seq_len = fit_seq_len(source, seq_len);
  lora.apply(source);
  if (!chat_format.empty()) {
    train::TokenizerSource tokenizer = source.tokenizer({});
    train::set_up_chat(source, tokenizer, chat_format);
  }
  if (source.lora) request.lora = source.lora->config;
  request.model = source.spec;
  request.recipe = recipe.recipe();
  request.moments = static_cast<int>(rule.rule().moments.size());
  request.matrix_rule = rule.matrix_rule();
  if (device == "cuda" || (device == "auto" && (request.sharding.offload || cuda_device_count() > 0)))
    request.device = Device::cuda();
  train::MemoryPlan plan = train::plan_memory(request);
  if (device == "auto" && room && !train::flags_that_fit(plan, *room)) {
    request.device = Device::cuda();  // which can offload
    plan = train::plan_memory(request);
  }
  if (room) {
    print(json ? to_json(plan, *room) + "\n" : to_string(plan, *room));
  } else {
    print(json ? to_json(plan) + "\n" : to_string(plan));
  }
  return 0;
}

}  // namespace wg::cli
