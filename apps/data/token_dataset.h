// Language-model data: files of text, records or tokens as rows of ids.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::data {

class Rows;

struct TokenOptions {
  int64_t seq_len = 0;
  int64_t vocab_size = 0;  ///< The model's; an id from here on is refused. 0 takes the tokenizer's.
  Tokenizer tokenizer;     ///< For text; files of tokens do not use it.
};

struct TokenSplit;

/// The rows that `widegrad train` makes, as docs/data.md describes: windows of text, or packed records
/// with the field kDocumentsField. Inputs and targets are int32, and a target in a prompt or in padding is
/// kIgnoreTarget. Sources has the options that these calls leave at their defaults.
class TokenDataset : public Dataset {
 public:
  /// All of these files and folders, with nothing held out. Text is tokenized now, and files of tokens are
  /// mapped.
  TokenDataset(const std::vector<std::filesystem::path>& paths, const TokenOptions& options);
  /// As for a text file with these contents.
  static TokenDataset from_text(std::string_view text, const TokenOptions& options);
  /// With no `validation` paths, a tenth of each training path is held out, as by Sources.
  static TokenSplit split(const std::vector<std::filesystem::path>& train,
                          const std::vector<std::filesystem::path>& validation, const TokenOptions& options);
  /// Internal.
  explicit TokenDataset(Rows rows);

  /// How many the rows were made from.
  int64_t tokens() const;

  int64_t size() const override;
  ExampleLayout layout() const override;
  void read(int64_t index, const Tensor& input, const Tensor& target) const override;
  void read_fields(int64_t index, const Fields& fields) const override;
  int64_t target_count(int64_t index) const override;
  Fingerprint fingerprint() const override;

 private:
  std::shared_ptr<const Rows> rows_;
};

struct TokenSplit {
  TokenDataset train, validation;
};

}  // namespace wg::data
