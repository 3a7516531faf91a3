// widegrad report
#include <algorithm>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/prompt.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/report/runs.h>
#include <widegrad/apps/train/run_folder.h>
#include <widegrad/core/file.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

class ReportCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("RUN...", folders_, "The runs to compare; they may still be going")->required();
    flags.add("--out FILE.html", out_, "The page to write")->required();
    flags.add("--prompt TEXT", prompt_, "The start of each run's sample (default: none)");
    flags.add("--tokens N", tokens_, "The length of each sample; 0 leaves them out and loads no model",
              at_least(0));
    machine_.declare(flags, false);
  }

  int run() override {
    WG_REQUIRE(out_.extension() == ".html" || out_.extension() == ".htm" || !std::filesystem::exists(out_),
               "--out: {} exists and is not an HTML page; choose a name that ends in .html", out_.string());
    require_utf8(prompt_, "--prompt");
    std::vector<report::Run> runs;
    runs.reserve(folders_.size());
    for (const std::filesystem::path& folder : folders_) {
      const bool starting = !path_exists(folder / "metrics.jsonl") && train::is_run_folder(folder);
      runs.push_back(
          {name_of(folder), starting ? std::vector<train::StepMetrics>() : train::read_metrics(folder)});
    }
    if (tokens_ > 0) {
      const Device device = machine_.select();
      for (size_t i = 0; i < runs.size(); ++i) runs[i].sample = sample(folders_[i], device);
    }
    if (out_.has_parent_path()) make_folder(out_.parent_path());
    write_file(out_, report::runs_page(runs));
    print(printable(out_.string()) + "\n");
    return 0;
  }

 private:
  /// The folder's own name, or the path as given where two runs share that.
  std::string name_of(const std::filesystem::path& folder) const {
    const auto own = [](const std::filesystem::path& path) {
      return (std::filesystem::absolute(path) / "").lexically_normal().parent_path().filename();
    };
    const auto namesakes = std::count_if(folders_.begin(), folders_.end(),
                                         [&](const auto& other) { return own(other) == own(folder); });
    return namesakes == 1 ? own(folder) : folder;
  }

  /// None for a run that has no checkpoint yet, or whose model is a user's own: its curves are still worth
  /// showing.
  std::optional<std::string> sample(const std::filesystem::path& folder, Device device) const {
    try {
      const train::ModelSource source = train::ModelSource::open_trained(folder);
      const Prompt prompt =
          prepare_prompt(source, {}, prompt_, {.max_tokens = tokens_, .sampling = {.temperature = 0.8}});
      nn::Gpt model = source.build({.device = device});
      return prompt_ + prompt.tokenizer.decode(nn::generate(model, prompt.ids, prompt.options));
    } catch (const Error& error) {
      logging::warning("no sample from {}: {}", folder.string(), error.what());
      return std::nullopt;
    }
  }

  std::vector<std::filesystem::path> folders_;
  std::filesystem::path out_;
  std::string prompt_;
  int64_t tokens_ = 200;
  MachineFlags machine_;
};

const Registration<ReportCommand> kReportCommand(
    {.name = "report",
     .position = 90,
     .summary = "Compare runs on one HTML page",
     .examples = "  widegrad report runs/master runs/nomaster --out report.html --prompt \"Once\""});

}  // namespace
}  // namespace wg::cli
