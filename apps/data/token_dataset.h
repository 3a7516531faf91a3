// Language-model data: files of text or tokens as one sequence of ids, cut into windows.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::data {

class Corpus;

struct TokenOptions {
  int64_t seq_len = 0;
  int64_t vocab_size = 0;  ///< The model's; an id from here on is refused. 0 takes the tokenizer's.
  Tokenizer tokenizer;     ///< For text; files of tokens do not use it.
};

struct TokenSplit;

/// Windows of seq_len + 1 tokens at stride seq_len. An example's input is the first seq_len and its target
/// the last seq_len, both int32; a target inside a prompt is kIgnoreTarget.
class TokenDataset : public Dataset {
 public:
  /// Joins files and folders in the order given; docs/data.md has the formats. Text is tokenized now, and
  /// files of tokens are mapped. Refuses data too short for one window.
  TokenDataset(const std::vector<std::filesystem::path>& paths, const TokenOptions& options);
  /// One document of text that is in memory.
  static TokenDataset from_text(std::string_view text, const TokenOptions& options);
  /// Data for a run. With no `validation` paths, the last tenth of all the tokens is held out. Sources
  /// does what `widegrad train` does.
  static TokenSplit split(const std::vector<std::filesystem::path>& train,
                          const std::vector<std::filesystem::path>& validation, const TokenOptions& options);

  int64_t tokens() const { return starts_.back(); }

  int64_t size() const override { return (tokens() - 1 + (pads_ ? seq_len_ - 1 : 0)) / seq_len_; }
  ExampleLayout layout() const override;
  void read(int64_t index, const Tensor& input, const Tensor& target) const override;
  int64_t target_count(int64_t index) const override;
  Fingerprint fingerprint() const override;

 private:
  friend class Sources;
  /// Tokens of the corpus.
  struct Stretch {
    int64_t first, count;
  };

  TokenDataset(const std::shared_ptr<const Corpus>& corpus, int64_t seq_len, std::string_view name);
  /// Joins the stretches. If it `pads`, the tokens after the last whole window get a window too.
  TokenDataset(std::shared_ptr<const Corpus> corpus, const std::vector<Stretch>& stretches, int64_t seq_len,
               bool pads);
  /// Visits the stretches that make up `count` tokens from number `first` on, each with its offset in those.
  void visit_stretches(int64_t first, int64_t count,
                       const std::function<void(Stretch, int64_t offset)>& visit) const;

  std::shared_ptr<const Corpus> corpus_;
  int64_t seq_len_;
  bool pads_;
  std::vector<Stretch> stretches_;
  std::vector<int64_t> starts_ = {0};  // the running sum of their counts
};

struct TokenSplit {
  TokenDataset train, validation;
};

}  // namespace wg::data
