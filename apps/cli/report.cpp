// widegrad report
#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/apps/tools/report/output_file.h>
#include <widegrad/apps/tools/report/runs.h>
#include <widegrad/core/file.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

/// None for a run that has no checkpoint yet, or whose model this program cannot build: its curves are still
/// worth showing.
std::optional<std::string> sample(const std::filesystem::path& folder, const std::string& text,
                                  int64_t tokens, const train::Machine& machine) {
  try {
    const train::Job job{.out = folder, .machine = machine};
    return text + job.sample(text, {.max_tokens = tokens, .sampling = {.temperature = 0.8}}).text;
  } catch (const Error& error) {
    logging::warning("no sample from {}: {}", folder.string(), error.what());
    return std::nullopt;
  }
}

}  // namespace

int run_report(Flags& flags) {
  std::vector<std::filesystem::path> folders;
  std::filesystem::path out;
  std::string text;
  int64_t tokens = 200;
  JobFlags shared(flags);
  flags.add("RUN...", folders, "The runs to compare; they may still be going")->required();
  flags.add("--out FILE.html", out, "The page to write")->required();
  flags.add("--prompt TEXT", text, "The start of each run's sample (default: none)");
  flags.add("--tokens N", tokens, "The length of each sample; 0 leaves them out and loads no model",
            at_least(0));
  shared.add_device();
  shared.parse({R"(widegrad report runs/master runs/nomaster --out report.html --prompt "Once")"});

  require_utf8(text, "--prompt");
  const std::vector<std::string> names = report::run_names(folders);
  std::vector<report::Run> runs;
  runs.reserve(folders.size());
  for (const std::filesystem::path& folder : folders) {
    const bool starting = !path_exists(folder / "metrics.jsonl") && train::is_run_folder(folder);
    runs.push_back(
        {names[runs.size()], starting ? std::vector<train::StepMetrics>() : train::read_metrics(folder)});
    runs.back().manifest = train::find_manifest(folder);
    // A sample says so itself.
    if (const std::string damage = train::tokenizer_damage(folder); tokens == 0 && !damage.empty())
      logging::warning("{}", damage);
  }
  if (out.has_parent_path()) make_folder(out.parent_path());
  const report::OutputFile page(out, report::is_runs_page);
  if (tokens > 0) {
    select_device(*shared.job.machine.device);  // a missing device is an error, and not a missing sample
    for (size_t i = 0; i < runs.size(); ++i)
      runs[i].sample = sample(folders[i], text, tokens, shared.job.machine);
  }
  page.write(report::runs_page(runs));
  print(printable(out.string()) + "\n");
  return 0;
}

}  // namespace wg::cli
