// widegrad plan
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/train/plan.h>

namespace wg::cli {
namespace {

class PlanCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--model PRESET|DIR", model_, "A preset, a Hugging Face folder or a run")->required();
    recipe_.declare(flags);
    flags.add("--ranks N", request_.ranks, "Over how many ranks the optimizer is sharded",
              between(1, 1 << 20));
    flags.add("--seq-len T", seq_len_, "Tokens per sequence (default: the model's context, up to 1024)",
              between(1, nn::GptConfig::kMaxContextLength));
    flags.add("--micro-batch N", request_.micro_batch, "Sequences per forward pass", between(1, 1 << 24));
    flags.add("--recompute", request_.recompute, "With each block run again in the backward pass");
    flags.add("--optimizer NAME", rule_.name, "The update rule", one_of({"adamw", "sgd"}));
    flags.add("--device NAME", device_, "The kind of device; it need not be here",
              one_of({"auto", "cpu", "cuda"}));
    flags.add("--json", json_, "Print the plan as JSON");
  }

  int run() override {
    train::ModelSource source = train::ModelSource::open(model_);
    request_.seq_len = fit_seq_len(source, seq_len_);
    request_.model = source.config;
    request_.recipe = recipe_.recipe();
    request_.moments = static_cast<int>(rule_.rule().moments.size());
    if (device_ == "cuda" || (device_ == "auto" && cuda_device_count() > 0)) request_.device = Device::cuda();
    const train::MemoryPlan plan = train::plan_memory(request_);
    print(json_ ? to_json(plan) + "\n" : to_string(plan));
    return 0;
  }

 private:
  std::string model_, device_ = "auto";
  std::optional<int64_t> seq_len_;
  train::PlanRequest request_;
  RecipeFlags recipe_;
  RuleFlags rule_;
  bool json_ = false;
};

const Registration<PlanCommand> kPlanCommand(
    {.name = "plan",
     .position = 70,
     .summary = "Show the memory that training takes on each rank",
     .examples = R"(  widegrad plan --model gpt2-xl --ranks 8 --micro-batch 4
  widegrad plan --model Llama-3.2-1B/ --precision bf16-split --seq-len 4096 --recompute --json)"});

}  // namespace
}  // namespace wg::cli
