// widegrad plan
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/jobs/plan.h>

namespace wg::cli {

int run_plan(Flags& flags) {
  JobFlags shared(flags);
  train::Job& job = shared.job;
  std::optional<std::string> memory;
  bool json = false;
  shared.add_model(/*required=*/true);
  shared.add_lora();
  flags.add("--chat-format NAME|FILE", job.chat_format,
            "A chat format, for the tokens that it adds to the model");
  shared.add_objective();
  shared.add_recipe();
  flags.add("--ranks N", job.machine.ranks, "Over how many ranks the optimizer is sharded (default: 1)",
            between(1, 1 << 20));
  shared.add_seq_len();
  flags.add("--micro-batch N", job.micro_batch, "Sequences per forward pass (default: 1)",
            between(1, 1 << 24));
  shared.add_memory();
  flags.add("--deterministic", job.deterministic, "With attention's repeatable algorithm on a GPU");
  shared.add_optimizer();
  flags.add("--memory SIZE", memory,
            "Say whether it fits in this much, such as 24GiB, and which flags would make it");
  flags.add("--device NAME", job.machine.device, "The kind of device; it need not be here",
            one_of({"auto", "cpu", "cuda"}));
  flags.add("--json", json, "Print the plan as JSON");
  shared.parse(
      {"widegrad plan --model gpt2-xl --ranks 8 --micro-batch 4",
       "widegrad plan --model Llama-3-8B/ --seq-len 2048 --memory 24GiB",
       "widegrad plan --model Llama-3-8B/ --lora-rank 16 --seq-len 2048 --recompute",
       "widegrad plan --model Llama-3.2-1B/ --precision bf16-split --seq-len 4096 --recompute --json"});

  if (memory) {
    const int64_t room = parse_memory(*memory);
    print(json ? to_json(job.plan(), room) + "\n" : to_string(job.plan(), room));
  } else {
    print(json ? to_json(job.plan()) + "\n" : to_string(job.plan()));
  }
  return 0;
}

}  // namespace wg::cli
