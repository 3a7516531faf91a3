// The model and the data of `study` and `audit`.
#pragma once

#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/train_data.h>

namespace wg::cli {

struct Subject {
  train::ModelSource model;
  int64_t seq_len;
  data::Sources sources;
};

/// The flags of `train` that choose a model and its training data.
struct SubjectFlags {
  std::string model = "tiny";
  std::optional<std::filesystem::path> tokenizer;
  std::vector<std::filesystem::path> paths;
  std::vector<double> mix;
  DataFlags reading;
  PackingFlag packing;
  AdapterFlags adapter;

  void declare(Flags& flags);
  /// Opens them as `train` would, and logs what the data holds.
  Subject open(std::optional<int64_t> seq_len);
};

}  // namespace wg::cli
