// widegrad train
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/jobs/training.h>
#include <widegrad/apps/run/signals.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

void add_step_flags(Flags& flags, JobFlags& shared) {
  train::Job& job = shared.job;
  flags.group("Length of the run");
  flags.add("--steps N", job.steps,
            "Optimizer steps (default: 1000; from trained weights, at most three epochs)",
            between(1, train::Options::kMaxSteps));
  flags.add("--epochs X", job.epochs, "In place of --steps: this many times the number of training examples");
  shared.add_seq_len();
  flags.add("--batch N", job.batch,
            "Sequences or pairs per step, over all ranks; without --steps, a small set gets fewer",
            between(1, train::Options::kMaxBatch));
  flags.add("--micro-batch N", job.micro_batch, "The most per forward pass per rank (default: what fits)",
            at_least(1));
  flags.add("--seed N", job.seed, "For initial weights, data order, dropout and rounding");

  flags.group("Optimizer");
  flags.add(
      "--lr X", job.lr,
      "The peak rate (default: 0.4 / width, up to 0.003; 5e-5 from weights; 3e-4 with LoRA; a tenth for DPO)",
      between(0, kMaxRate));
  flags.add_converted("--schedule NAME", to_string(*job.schedule), "What follows the warm-up",
                      one_of({"cosine", "constant", "wsd"}),
                      [&job](const std::string& name) { job.schedule = optim::parse_schedule_kind(name); });
  flags.add("--warmup N", job.warmup, "Steps of warm-up (default: a twentieth, up to 1000)", at_least(0));
  flags.add("--final-lr-fraction X", job.final_lr_fraction, "The last rate over the peak", between(0, 1));
  flags.add("--decay-fraction X", job.decay_fraction, "The share of steps in wsd's decay", between(0, 1));
  flags.add("--weight-decay X", job.weight_decay, "For matrices and embeddings", between(0, kMaxRate));
  flags.add("--clip X", job.clip, "The largest gradient norm; 0 turns clipping off", at_least(0));
  shared.add_optimizer();
  flags.add("--beta1 X", job.beta1, "AdamW's decay of the gradients' mean", between(0, 1));
  flags.add("--beta2 X", job.beta2, "AdamW's decay of their mean square", between(0, 1));
  flags.add("--momentum X", job.momentum, "The momentum of SGD (default: 0.9) or Muon (0.95)", between(0, 1));
  flags.group("Precision");
  shared.add_recipe();
}

void add_record_flags(Flags& flags, train::Job& job) {
  flags.group("Saving and watching");
  flags.add("--save-every N", job.save_every, "Steps between checkpoints; 0 saves only the last",
            at_least(0));
  flags.add("--keep N", job.keep, "Checkpoints to keep, beside the best; 0 keeps all", at_least(0));
  flags.add("--stop-after N", job.stop_after, "Save and exit after step N; the schedule spans --steps",
            at_least(1));
  flags.add("--val-every N", job.val_every,
            "Steps between validations, or an epoch of a small set; 0 for only the last", at_least(0));
  flags.add("--val-tokens N", job.val_tokens,
            "Cap on validation; 0 for none (default: 2^20, or 20 batches if more)", at_least(0));
  flags.add("--log-every N", job.log_every, "Steps between extra log lines; 0 for none", at_least(0));
  flags.add("--tensorboard", job.tensorboard, "Also write event files, to RUN/tensorboard");
  flags.add("--diagnostics", job.diagnostics,
            "Record lost updates, descent quality and each block's gradient norm");
  flags.add("--profile", job.profile, "Show the time per kernel at the end");
  flags.add("--peak-tflops X", job.peak_tflops, "One device's peak, for MFU (default: known for common GPUs)",
            at_least(0));
  flags.add("--detect-anomalies", job.detect_anomalies,
            "Stop at the first op that makes a NaN or an infinity; slow");
}

void print_result(const train::Job& job, const train::TrainResult& result, bool json) {
  const std::string run = printable(result.folder.string());
  if (!result.trained) {
    logging::info("nothing to do: {} is at step {} already; raise {} to go on", run, result.step,
                  result.step < result.steps ? "--stop-after"
                  : job.epochs               ? "--epochs"
                                             : "--steps");
  } else if (result.step < result.steps && result.blow_up.empty()) {
    logging::info("stopped at step {} of {}; run the command again{} to resume", result.step, result.steps,
                  result.step == job.stop_after ? " without --stop-after" : "");
  }
  const std::optional<train::StepMetrics>& last = result.last;
  const std::string better =
      result.better ? fmt::format("{} is better, with val_loss {:.4f}, and --best takes it",
                                  printable(result.better->folder.string()), result.better->val_loss)
                    : "";
  if (json && !better.empty()) logging::info("{}", better);
  if (json) return print((last ? to_json(*last) : Json::object({{"step", result.step}}).line()) + "\n");
  if (!last) return;
  print(fmt::format("{}: step {}, loss {:.4f}{}{}\n", run, last->step, last->loss,
                    last->val_loss ? fmt::format(", val_loss {:.4f}", *last->val_loss) : "",
                    better.empty() ? "" : "; " + better));
}

}  // namespace

int run_train(Flags& flags) {
  JobFlags shared(flags);
  train::Job& job = shared.job;
  bool json = false;
  flags
      .add("--out RUN", job.out,
           "The run's folder. If it holds a run, that resumes, and keeps the values of flags that are left "
           "out")
      ->required();
  flags.add("--from CHECKPOINT|RUN", job.from,
            "Start a new run that goes on from there, with its state and its settings");
  flags.add_config();
  flags.group("Data");
  shared.add_data(/*required=*/false);
  flags.add("--val PATH...", job.val,
            "Validation data (default: a tenth of each --data path, up to --val-tokens)");
  shared.add_objective();
  flags.group("Model");
  shared.add_model();
  shared.add_tokenizer();
  flags.add("--vocab-size N", job.vocab_size,
            "A preset's number of token ids (default: its own, or the tokenizer's)",
            between(1, nn::GptConfig::kMaxVocabSize));
  flags.add("--dropout X", job.dropout, "On embeddings and residual branches", between(0, 1));
  flags.group("LoRA");
  shared.add_lora();
  add_step_flags(flags, shared);
  flags.group("Speed and memory");
  shared.add_ranks();
  shared.add_memory();
  flags.add("--deterministic", job.deterministic, "Repeat bit for bit on a GPU too, at a cost in memory");
  flags.add("--cuda-graph", job.cuda_graph, "Capture the step as a CUDA graph");
  flags.add("--autotune", job.autotune,
            "Time the GPU's GEMM algorithms and fused kernels, and keep the choices with the run");
  add_record_flags(flags, job);
  flags.add("--json", json, "Print the last step's metrics as JSON");
  shared.parse(
      {"widegrad train --data book.txt --out runs/book", "widegrad train --out runs/book",
       "widegrad train --from runs/book --out runs/cooldown --schedule wsd --steps 1200",
       "widegrad train --data book.txt --model llama-tiny --set layers=6 width=128 --out runs/deeper",
       "widegrad train --data shards/ --model gpt2 --batch 512 --steps 19000 --ranks 8 --out runs/gpt2",
       "widegrad train --data chat.jsonl --model SmolLM2-135M-Instruct/ --out runs/chat",
       "widegrad train --data chat.jsonl --model SmolLM2-135M-Instruct/ --lora-rank 16 --out runs/lora",
       "widegrad train --data pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out runs/dpo",
       "widegrad train --data web/ code/ --mix 3 1 --epochs 2 --out runs/mixed",
       "widegrad train --data shards/ --model Llama-3-8B/ --zero 3 --recompute --ranks 8 --out runs/8b",
       "widegrad train --config run.toml --precision bf16-stochastic"});

  if (const train::Machine machine = job.recalled().machine; machine.starts_ranks()) {
    train::check_training(job);
    return supervise(machine);
  }
  train::Training training(job);
  // Never destroyed: a signal that arrives while the process exits must not turn a saved run into a failure.
  [[maybe_unused]] static const auto* const kSignals = new train::StopSignals;
  const train::TrainResult result = training.run();
  if (!result.first_rank) return 0;
  print_result(job, result, json);
  result.require_sound();
  return 0;
}

}  // namespace wg::cli
