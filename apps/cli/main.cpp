// Finds and runs a subcommand, and turns failures into exit statuses.
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <fcntl.h>
#include <unistd.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/main.h>
#include <widegrad/config.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/launch.h>

namespace wg::cli {
namespace {

int run_program(std::vector<std::string> words) {
  CLI::App app("Widegrad trains GPT-style models, with bf16 parameters and true fp32 gradients.", "widegrad");
  app.get_formatter()->column_width(28);
  app.set_version_flag(
      "--version", fmt::format("widegrad {} ({})", WG_VERSION, WG_WITH_CUDA ? "CPU and CUDA" : "CPU only"));
  app.require_subcommand(1)->footer(R"(Examples:
  widegrad train --data book.txt --out runs/book
  widegrad sample --model runs/book --prompt "Once"
  widegrad train --help)");
  if (!words.empty() && words[0] == "help") words = {words.size() > 1 ? words[1] : "-h", "--help"};

  const Registration* chosen = nullptr;
  for (const auto& [position, command] : Registration::all()) {
    app.add_subcommand(command->info.name, command->info.summary)
        ->footer(fmt::format("Examples:\n{}", command->info.examples));
    if (!words.empty() && words[0] == command->info.name) chosen = command;
  }
  if (words.empty()) {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }
  try {
    Flags flags(chosen ? *app.get_subcommand(words[0]) : app, words);
    if (chosen) return chosen->run(flags);
    flags.parse();  // for help or the version, or to refuse the first word
    refuse("the command comes first. See widegrad --help");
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
