#include <cerrno>
#include <cstdio>
#include <cstring>

#include <unistd.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/core/text.h>

namespace wg::cli {

std::map<int, const Registration*>& Registration::all() {
  static std::map<int, const Registration*> registered;
  return registered;
}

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

}  // namespace wg::cli
