// widegrad export
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/jobs/export_model.h>
#include <widegrad/apps/jobs/lora_run.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/run/signals.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/peft.h>

namespace wg::cli {
namespace {

/// A run is known by where it is. The checksum keeps that path out of a folder that may be published.
std::string origin_of(const train::ModelSource& source) {
  std::string place = canonical(train::run_folder_of(source.folder));
  if (!source.adapter_folder.empty()) place += "\n" + canonical(source.adapter_folder).string();
  return checksum(as_bytes(place));
}

}  // namespace

int run_export(Flags& flags) {
  ModelFlags model_flags;
  const std::filesystem::path& run = model_flags.folder;
  std::filesystem::path out;
  std::optional<std::filesystem::path> tokenizer_path;
  std::string dtype = "fp32";
  bool overwrite = false, adapter_only = false;
  flags.add("RUN", model_flags.folder, "A run, one of its checkpoints, or the base of --adapter")->required();
  flags.add("--out DIR", out, "The folder to write; an earlier export of this run is replaced")->required();
  flags.add("--dtype DTYPE", dtype, "Of the weights; fp32 keeps every bit", one_of({"fp32", "bf16", "fp16"}));
  flags.add("--tokenizer DIR", tokenizer_path, "The tokenizer to include (default: the run's)");
  flags.add("--overwrite", overwrite, "Also replace the export of another run");
  flags.add("--adapter-only", adapter_only,
            "Write a LoRA adapter as PEFT's files, and not merged into its base");
  model_flags.adapter.declare(flags);
  flags.parse({"widegrad export runs/book --out book-model",
               "widegrad export runs/book/checkpoints/step-00000750 --out book-750 --dtype bf16",
               "widegrad export runs/lora --out adapter --adapter-only"});

  WG_REQUIRE(!train::is_run_folder(out), "--out {} is a run; export to another folder", out.string());
  const train::ModelSource source = model_flags.open();
  std::error_code ignored;
  WG_REQUIRE(
      !source.lora || !equivalent(source.is_lora_run() ? train::LoraBase::of(source).folder : source.folder,
                                  out, ignored),
      "--out {} is the adapter's base, which it cannot do without; export to another folder", out.string());
  if (adapter_only) {
    WG_REQUIRE(source.lora, "--adapter-only: {} is not a LoRA run; leave the flag out", run.string());
  } else {
    nn::detail::require_hf_mapping(source.spec, "export " + run.string());
    // transformers would load the adapter in place of the model.
    WG_REQUIRE(!path_exists(out / nn::kPeftConfig), "--out {} holds an adapter; export to another folder",
               out.string());
  }
  const train::TokenizerSource tokenizer = source.tokenizer(tokenizer_path);
  warn_of_wrong_tokenizer(source, tokenizer);
  if (!tokenizer.has_files()) logging::warning("there are no tokenizer files to export");
  // Each tensor is read as it is written, so the model is never whole in memory.
  const nn::LazyWeights lazy;
  // An adapter is merged in fp32, so that each weight is rounded once.
  const auto model =
      adapter_only ? nullptr : source.build_merged({.dtype = source.lora ? DType::fp32 : parse_dtype(dtype)});
  // Exiting midway would strand a hidden file of the model's size, or mix the files of two exports.
  const train::StopSignals signals("\nfinishing the export first\n");
  if (adapter_only) {
    const train::LoraBase base = train::LoraBase::of(source);
    nn::write_peft_folder(*source.lora, source.spec, out,
                          {.dtype = parse_dtype(dtype),
                           .base_name = base.name(),
                           .base = base.fingerprint,
                           .files = tokenizer.has_files() ? tokenizer.files() : data::TokenizerFiles(),
                           .origin = origin_of(source),
                           .overwrite = overwrite});
  } else {
    train::export_model(*model, source, tokenizer, out,
                        {.dtype = parse_dtype(dtype), .origin = origin_of(source), .overwrite = overwrite});
  }
  const std::string step =
      source.checkpoint ? fmt::format(" at step {}", source.checkpoint->manifest.step) : "";
  print(fmt::format("exported {}{}{} to {}, in {}\n", adapter_only ? "the adapter of " : "",
                    printable(run.string()), step, printable(out.string()), dtype));
  return 0;
}

}  // namespace wg::cli
