// Finds and runs a subcommand, prints its results, and turns failures into exit statuses.
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <fcntl.h>
#include <unistd.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/main.h>
#include <widegrad/config.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/launch.h>

namespace wg::cli {
namespace {

struct Command {
  const char* name;
  int (*run)(Flags&);
  const char* summary;
};

constexpr Command kCommands[] = {
    {"train", run_train, "Train a model, or resume a run"},
    {"eval", run_eval, "Measure a model's loss and perplexity on data"},
    {"sample", run_sample, "Continue a prompt"},
    {"chat", run_chat, "Talk with a model, a line at a time"},
    {"export", run_export, "Write a run as a Hugging Face folder"},
    {"tokenize", run_tokenize, "Turn text into token ids"},
    {"inspect", run_inspect, "Describe a run, a model folder or data"},
    {"plan", run_plan, "Show the memory that training takes on each rank"},
    {"verify", run_verify, "Check a model's cache, packing, adapters and gradients"},
    {"study", run_study, "Compare the precision recipes on one model"},
    {"audit", run_audit, "Measure what a recipe does to each gradient of a model"},
    {"report", run_report, "Compare runs on one HTML page"},
    {"doctor", run_doctor, "Check this machine's driver, libraries, kernels and collectives"}};

int run_program(std::vector<std::string> words) {
  const std::string name = printable(program_invocation_short_name);
  CLI::App app("Widegrad trains GPT-style models, with bf16 parameters and true fp32 gradients.",
               name.empty() || name.starts_with("widegrad") ? "widegrad" : name);
  app.get_formatter()->column_width(28);
  app.set_version_flag(
      "--version", fmt::format("widegrad {} ({})", WG_VERSION, WG_WITH_CUDA ? "CPU and CUDA" : "CPU only"));
  app.require_subcommand(1);
  if (!words.empty() && words[0] == "help") words = {words.size() > 1 ? words[1] : "-h", "--help"};

  for (const Command& command : kCommands) app.add_subcommand(command.name, command.summary);
  if (words.empty()) {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }
  try {
    for (const Command& command : kCommands) {
      Flags flags(*app.get_subcommand(command.name), words);
      if (words[0] == command.name) return command.run(flags);
    }
    // This asks for help or the version, or refuses the first word.
    Flags(app, words)
        .parse({"widegrad train --data book.txt --out runs/book",
                R"(widegrad sample --model runs/book --prompt "Once")", "widegrad train --help"});
    refuse("the command comes first. See {} --help", app.get_name());
  } catch (const CLI::Success& request) {
    print(request.get_name() == "CallForVersion" ? app.version() + "\n" : app.help());
    return 0;
  }
}

/// Prints the exception in flight and returns the exit status for it.
int report_exception() {
  try {
    throw;
  } catch (const InputError& error) {
    logging::error("{}", error.what());
    return 2;
  } catch (const std::bad_alloc&) {
    logging::error("out of memory; `widegrad plan` shows what a model needs");
  } catch (const std::exception& error) {
    logging::error("{}", error.what());
  } catch (...) {
    logging::error("unknown failure");
  }
  return 1;
}

/// Otherwise the next file to be opened would become standard output or error. Writes to these still fail.
void occupy_closed_streams() {
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDONLY);
  if (descriptor >= 0) close(descriptor);
}

/// Files appear whole or not at all. A command that writes large ones takes the signals with StopSignals.
void exit_on_signal(int /*signal*/) {
  constexpr std::string_view kMessage = "\ninterrupted\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

}  // namespace

void print(std::string_view results) {
  std::string text(results);
  if (isatty(STDOUT_FILENO) != 0) {
    std::erase(text, '\r');  // what a model has learnt from CRLF
    text = printable(text, "\n\t");
  }
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  WG_ENSURE(written, "cannot write to standard output: {}", std::strerror(errno));
}

int main(int argc, char** argv) {
  occupy_closed_streams();
  // A closed pipe or a file size limit then fails the write, which is reported like any other error.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  for (const int signal : dist::stop_signals()) std::signal(signal, exit_on_signal);
  std::set_terminate([] { std::_Exit(std::current_exception() ? report_exception() : 1); });
  try {
    return run_program({argv + 1, argv + argc});
  } catch (...) {
    return report_exception();
  }
}

}  // namespace wg::cli
