// widegrad export
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/train/run_folder.h>
#include <widegrad/apps/train/signals.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::cli {
namespace {

/// A run is known by where it is. The checksum keeps that path out of a folder that may be published.
std::string origin_of(const train::ModelSource& source) {
  return checksum(as_bytes(canonical(train::run_folder_of(source.folder)).string()));
}

class ExportCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("RUN", run_, "A run, or the folder of one of its checkpoints")->required();
    flags.add("--out DIR", out_, "The folder to write; an earlier export of this run is replaced")
        ->required();
    flags.add("--dtype DTYPE", dtype_, "Of the weights; fp32 keeps every bit",
              one_of({"fp32", "bf16", "fp16"}));
    flags.add("--tokenizer DIR", tokenizer_, "The tokenizer to include (default: the run's)");
    flags.add("--overwrite", overwrite_, "Also replace the export of another run");
  }

  int run() override {
    WG_REQUIRE(!train::is_run_folder(out_), "--out {} is a run; export to another folder", out_.string());
    const train::ModelSource source = train::ModelSource::open_trained(run_);
    const train::TokenizerSource tokenizer = source.tokenizer(tokenizer_);
    warn_of_wrong_tokenizer(source, tokenizer);
    if (tokenizer.folder.empty()) logging::warning("there are no tokenizer files to export");
    const nn::Gpt model = source.build({.dtype = parse_dtype(dtype_)});
    // Exiting midway would strand a hidden file of the model's size, or mix the files of two exports.
    const train::StopSignals signals("\nfinishing the export first\n");
    nn::export_hf_model(model, out_,
                        {.source = tokenizer.folder, .origin = origin_of(source), .overwrite = overwrite_});
    const std::string step =
        source.checkpoint ? fmt::format(" at step {}", source.checkpoint->manifest.step) : "";
    print(fmt::format("exported {}{} to {}, in {}\n", printable(run_.string()), step,
                      printable(out_.string()), dtype_));
    return 0;
  }

 private:
  std::filesystem::path run_, out_;
  std::optional<std::filesystem::path> tokenizer_;
  std::string dtype_ = "fp32";
  bool overwrite_ = false;
};

const Registration<ExportCommand> kExportCommand({.name = "export",
                                                  .position = 40,
                                                  .summary = "Write a run as a Hugging Face folder",
                                                  .examples = R"(  widegrad export runs/book --out book-model
  widegrad export runs/book/checkpoints/step-00000750 --out book-750 --dtype bf16)"});

}  // namespace
}  // namespace wg::cli
