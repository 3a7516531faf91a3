// What the manual's blocks take for granted: a model, some tokens, and files in the current folder.
#pragma once

#include <widegrad/widegrad.h>

#include "tests/support/testing.h"

namespace wg::testing {

inline nn::Gpt small_gpt(int64_t context_length = 8, Device device = {}) {
  return nn::Gpt({.vocab_size = 256,
                  .context_length = context_length,
                  .layers = 1,
                  .width = 16,
                  .heads = 2,
                  .tie_embeddings = false},
                 {.device = device});
}

/// Eight tokens to an example.
inline data::TokenDataset alphabet() {
  return data::TokenDataset::from_text("abcdefghijklmnopqrstuvwxyz abcdefghijklmnopqrstuvwxyz",
                                       {.seq_len = 8});
}

inline data::Batch first_two(const data::Dataset& dataset, Device device = {}) {
  return data::read_batch(dataset, std::vector<int64_t>{0, 1}, device);
}

/// A scratch folder that is the current one for a scope.
class CurrentFolder : public ScratchDir {
 public:
  CurrentFolder() { std::filesystem::current_path(path()); }
  ~CurrentFolder() { std::filesystem::current_path(before_); }
  CurrentFolder(const CurrentFolder&) = delete;
  CurrentFolder& operator=(const CurrentFolder&) = delete;

  /// Copies a file or folder of tests/stored here.
  void take(const std::string& stored, const std::string& name) const {
    std::filesystem::copy(WG_TESTS "/stored/" + stored, path() / name);
  }

 private:
  std::filesystem::path before_ = std::filesystem::current_path();
};

}  // namespace wg::testing
