// A subcommand of `widegrad`. Each is one file, with a function that declares its flags, parses them and does
// the work, and then its registration:
//
//   const Registration kHello(run_hello, {.name = "hello", .position = 120, .summary = "Hi", .examples =
//   ""});
#pragma once

#include <map>
#include <string_view>

#include <widegrad/apps/cli/flags.h>

namespace wg::cli {

/// Returns the exit status. An InputError becomes status 2, and any other exception status 1.
using Command = int (*)(Flags& flags);

struct CommandInfo {
  const char* name;
  int position;  ///< Its place in --help, in steps of ten.
  const char* summary;
  const char* examples;  ///< Indented command lines, for the end of its --help.
};

struct Registration {
  Registration(Command command, CommandInfo about) : run(command), info(about) {
    all()[info.position] = this;
  }
  /// By position.
  static std::map<int, const Registration*>& all();

  Command run;
  CommandInfo info;
};

/// Writes results to standard output, and flushes. A terminal gets control characters escaped, and anything
/// else the exact bytes. Throws when they cannot be written.
void print(std::string_view results);

}  // namespace wg::cli
