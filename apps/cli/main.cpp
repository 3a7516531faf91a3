// Parses the command line, runs a subcommand, and turns failures into exit statuses.
#include <algorithm>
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

/// CLI11 would take the next flag for the value, as when a shell variable is empty.
void require_values(const CLI::App& command, const std::vector<std::string>& words) {
  const auto flag = [&](const std::string& word) {
    return word.starts_with("--") ? command.get_option_no_throw(word.substr(0, word.find('='))) : nullptr;
  };
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const CLI::Option* option = words[i].find('=') >= words[i].size() - 1 ? flag(words[i]) : nullptr;
    WG_REQUIRE(!option || option->get_expected_min() == 0 || !flag(words[i + 1]),
               "{0} needs a value, and is followed by the flag {1}. If that is the value, write {0}={1}",
               option->get_name(), words[i + 1]);
  }
}

int run_program(std::vector<std::string> words) {
  CLI::App app("Widegrad trains GPT-style models, with bf16 parameters and true fp32 gradients.", "widegrad");
  app.get_formatter()->column_width(28);
  app.set_version_flag(
      "--version", fmt::format("widegrad {} ({})", WG_VERSION, WG_WITH_CUDA ? "CPU and CUDA" : "CPU only"));
  app.require_subcommand(1)->footer(R"(Examples:
  widegrad train --data book.txt --out runs/book
  widegrad sample --model runs/book --prompt "Once"
  widegrad train --help)");
  if (!words.empty() && words[0] == "help") words = {words.size() > 1 ? words[1] : "--help", "--help"};

  std::unique_ptr<Command> command;
  const CLI::App* chosen = &app;
  std::ranges::sort(commands(), {}, &CommandInfo::position);
  for (const CommandInfo& info : commands()) {
    CLI::App* below =
        app.add_subcommand(info.name, info.summary)->footer(fmt::format("Examples:\n{}", info.examples));
    if (words.empty() || words[0] != info.name) continue;
    Flags flags(*below);
    (command = info.make())->declare(flags);
    for (CLI::Option* option : below->get_options(std::mem_fn(&CLI::Option::get_required)))
      option->description(option->get_description() + " (required)");
    chosen = below;
  }
  WG_REQUIRE(command || words.empty() || words[0] == "--help" || words[0] == "-h" || words[0] == "--version",
             "there is no command '{}'.{} See widegrad --help", words[0],
             suggestion(words[0], known_words(app)));
  if (words.empty()) return std::fputs(app.help().c_str(), stderr), 2;
  require_values(*chosen, words);
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::Success& request) {
    print(request.get_name() == "CallForVersion" ? app.version() + "\n" : app.help());
    return 0;
  } catch (const CLI::ParseError& error) {
    const std::string help = fmt::format("widegrad {} --help", chosen->get_name());
    for (const std::string& extra : app.remaining(true)) {
      WG_REQUIRE(extra == "--", "{} does not expect '{}'.{} See {}", chosen->get_name(), extra,
                 extra.starts_with('-') ? suggestion(extra.substr(0, extra.find('=')), known_words(*chosen))
                                        : " Quote a value that has spaces.",
                 help);
    }
    const std::string cause = error.what();
    refuse("{}{} See {}", cause, cause.ends_with('.') || cause.ends_with('?') ? "" : ".", help);
  }
  return command->run();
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
