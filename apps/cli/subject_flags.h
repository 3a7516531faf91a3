// The model and the data of `study` and `audit`.
#pragma once

#include <widegrad/apps/cli/data_flags.h>
#include <widegrad/apps/data/sources.h>

namespace wg::cli {

struct Subject {
  train::ModelSource model;
  int64_t seq_len;
  data::Sources sources;
};

/// --model, --tokenizer, --data and the reading flags.
struct SubjectFlags {
  std::string model = "tiny";
  std::optional<std::filesystem::path> tokenizer;
  std::vector<std::filesystem::path> paths;
  DataFlags reading;

  void declare(Flags& flags);
  /// Opens them as `train` would, and logs what the data holds.
  Subject open(std::optional<int64_t> seq_len, data::Packing packing);
};

}  // namespace wg::cli
