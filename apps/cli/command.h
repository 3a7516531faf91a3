// A subcommand of `widegrad`. Each is one file that ends with its registration:
//
//   const Registration<Hello> kHello({.name = "hello", .position = 120, .summary = "Hi", .examples = ""});
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <widegrad/apps/cli/flags.h>

namespace wg::cli {

class Command {
 public:
  virtual ~Command() = default;

  /// Binds flags to the command's own members.
  virtual void declare(Flags& flags) = 0;
  /// Returns the exit status. An InputError becomes status 2, and any other exception status 1.
  virtual int run() = 0;
};

struct CommandInfo {
  const char* name;
  int position;  ///< Its place in --help, in steps of ten.
  const char* summary;
  const char* examples;  ///< Indented command lines, for the end of its --help.
  std::unique_ptr<Command> (*make)() = nullptr;
};

std::vector<CommandInfo>& commands();

template <class T>
struct Registration {
  explicit Registration(CommandInfo info) {
    info.make = []() -> std::unique_ptr<Command> { return std::make_unique<T>(); };
    commands().push_back(info);
  }
};

/// Writes results to standard output, and flushes. A terminal gets control characters escaped, and anything
/// else the exact bytes. Throws when they cannot be written.
void print(std::string_view text);

}  // namespace wg::cli
