// widegrad export
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/train/export_model.h>
#include <widegrad/apps/train/run_folder.h>
#include <widegrad/apps/train/signals.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::cli {
namespace {

/// A run is known by where it is. The checksum keeps that path out of a folder that may be published.
std::string origin_of(const train::ModelSource& source) {
  return checksum(as_bytes(canonical(train::run_folder_of(source.folder)).string()));
}

}  // namespace

int run_export(Flags& flags) {
  std::filesystem::path run, out;
  std::optional<std::filesystem::path> tokenizer_path;
  std::string dtype = "fp32";
  bool overwrite = false;
  flags.add("RUN", run, "A run, or the folder of one of its checkpoints")->required();
  flags.add("--out DIR", out, "The folder to write; an earlier export of this run is replaced")->required();
  flags.add("--dtype DTYPE", dtype, "Of the weights; fp32 keeps every bit", one_of({"fp32", "bf16", "fp16"}));
  flags.add("--tokenizer DIR", tokenizer_path, "The tokenizer to include (default: the run's)");
  flags.add("--overwrite", overwrite, "Also replace the export of another run");
  flags.parse({"widegrad export runs/book --out book-model",
               "widegrad export runs/book/checkpoints/step-00000750 --out book-750 --dtype bf16"});

  WG_REQUIRE(!train::is_run_folder(out), "--out {} is a run; export to another folder", out.string());
  const train::ModelSource source = train::ModelSource::open_trained(run);
  nn::detail::require_hf_mapping(source.spec, "export " + run.string());
  const train::TokenizerSource tokenizer = source.tokenizer(tokenizer_path);
  warn_of_wrong_tokenizer(source, tokenizer);
  if (tokenizer.folder.empty()) logging::warning("there are no tokenizer files to export");
  const auto model = source.build({.dtype = parse_dtype(dtype)});
  // Exiting midway would strand a hidden file of the model's size, or mix the files of two exports.
  const train::StopSignals signals("\nfinishing the export first\n");
  train::export_model(*model, source, tokenizer, out, {.origin = origin_of(source), .overwrite = overwrite});
  const std::string step =
      source.checkpoint ? fmt::format(" at step {}", source.checkpoint->manifest.step) : "";
  print(fmt::format("exported {}{} to {}, in {}\n", printable(run.string()), step, printable(out.string()),
                    dtype));
  return 0;
}

}  // namespace wg::cli
