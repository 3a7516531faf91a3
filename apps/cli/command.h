// The subcommands of `widegrad`. Each is one file, with a function that declares its flags, parses them and
// does the work. It returns the exit status. An InputError becomes status 2, and any other exception
// status 1.
#pragma once

#include <widegrad/apps/cli/flags.h>
#include <widegrad/core/json.h>

namespace wg::cli {

int run_train(Flags& flags);
int run_eval(Flags& flags);
int run_sample(Flags& flags);
int run_chat(Flags& flags);
int run_export(Flags& flags);
int run_tokenize(Flags& flags);
int run_inspect(Flags& flags);
int run_plan(Flags& flags);
int run_verify(Flags& flags);
int run_study(Flags& flags);
int run_audit(Flags& flags);
int run_report(Flags& flags);
int run_doctor(Flags& flags);

/// Writes results to standard output, and flushes. A terminal gets control characters escaped, and anything
/// else the exact bytes. Throws when they cannot be written.
void print(std::string_view results);
/// Prints an object on one line.
inline void print_json(const Json::Members& members) { print(Json::object(members).line() + "\n"); }

}  // namespace wg::cli
