// The `widegrad` command as a library: link widegrad::cli, and call this from your own main().
#pragma once

namespace wg::cli {

/// Runs the command line, and returns the status to exit with. It takes over the process's signal and
/// terminate handlers, and may start the same program again for more ranks.
int main(int argc, char** argv);

}  // namespace wg::cli
