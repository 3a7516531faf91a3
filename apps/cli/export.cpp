// widegrad export
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/core/text.h>

namespace wg::cli {

int run_export(Flags& flags) {
  JobFlags shared(flags);
  train::ExportChoice choice;
  std::filesystem::path run, out;
  std::string dtype = to_string(choice.dtype);
  flags.add("RUN", run, "A run, one of its checkpoints, or the base of --adapter")->required();
  flags.add("--out DIR", out, "The folder to write; an earlier export of this run is replaced")->required();
  flags.add("--dtype DTYPE", dtype, "Of the weights; fp32 keeps every bit", one_of({"fp32", "bf16", "fp16"}));
  flags.add("--tokenizer DIR", shared.job.tokenizer, "The tokenizer to include (default: the run's)");
  flags.add("--overwrite", choice.overwrite, "Also replace the export of another run, or of a later step");
  flags.add("--adapter-only", choice.adapter_only,
            "Write a LoRA adapter as PEFT's files, and not merged into its base");
  shared.add_best();
  shared.add_adapter();
  shared.parse({"widegrad export runs/book --out book-model",
                "widegrad export runs/book/checkpoints/step-00000750 --out book-750 --dtype bf16",
                "widegrad export runs/lora --out adapter --adapter-only"});
  shared.job.model = run.string();
  choice.dtype = parse_dtype(dtype);

  const std::optional<int64_t> step = shared.job.export_to(out, choice);
  print(fmt::format("exported {}{}{} to {}, in {}\n", choice.adapter_only ? "the adapter of " : "",
                    printable(run.string()), step ? fmt::format(" at step {}", *step) : "",
                    printable(out.string()), dtype));
  return 0;
}

}  // namespace wg::cli
