// widegrad plan
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/train/chat_setup.h>
#include <widegrad/apps/train/plan.h>

namespace wg::cli {

int run_plan(Flags& flags) {
  std::string model, chat_format, device = "auto";
  std::optional<int64_t> seq_len;
  train::PlanRequest request;
  RecipeFlags recipe;
  RuleFlags rule;
  LoraFlags lora;
  bool json = false;
  flags.add("--model PRESET|DIR", model, "A preset, a Hugging Face folder or a run")->required();
  lora.declare(flags);
  flags.add("--chat-format NAME|FILE", chat_format,
            "A chat format, for the tokens that it adds to the model");
  recipe.declare(flags);
  flags.add("--ranks N", request.ranks, "Over how many ranks the optimizer is sharded", between(1, 1 << 20));
  flags.add("--seq-len T", seq_len, "Tokens per sequence (default: the model's context, up to 1024)",
            between(1, nn::GptConfig::kMaxContextLength));
  flags.add("--micro-batch N", request.micro_batch, "Sequences per forward pass", between(1, 1 << 24));
  flags.add("--recompute", request.recompute, "With each block run again in the backward pass");
  flags.add("--optimizer NAME", rule.name, "The update rule", one_of({"adamw", "sgd"}));
  flags.add("--device NAME", device, "The kind of device; it need not be here",
            one_of({"auto", "cpu", "cuda"}));
  flags.add("--json", json, "Print the plan as JSON");
  flags.parse(
      {"widegrad plan --model gpt2-xl --ranks 8 --micro-batch 4",
       "widegrad plan --model Llama-3-8B/ --lora-rank 16 --seq-len 2048 --recompute",
       "widegrad plan --model Llama-3.2-1B/ --precision bf16-split --seq-len 4096 --recompute --json"});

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
  if (device == "cuda" || (device == "auto" && cuda_device_count() > 0)) request.device = Device::cuda();
  const train::MemoryPlan plan = train::plan_memory(request);
  print(json ? to_json(plan) + "\n" : to_string(plan));
  return 0;
}

}  // namespace wg::cli
