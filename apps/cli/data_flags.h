// The flags that say how to read data, for every subcommand that takes some.
#pragma once

#include <widegrad/apps/cli/flags.h>
#include <widegrad/apps/data/read_options.h>

namespace wg::cli {

/// --format, the field flags and --skip-bad-records.
class DataFlags {
 public:
  void declare(Flags& flags);
  /// Under the current rules. Refuses flags that contradict each other.
  data::ReadOptions options() const;

 private:
  data::ReadOptions options_;
};

}  // namespace wg::cli
