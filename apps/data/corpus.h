// The tokens of several files as one sequence with random access. Internal.
#pragma once

#include <future>

#include <widegrad/apps/data/tokenized_text.h>

namespace wg::data {

class Corpus {
 public:
  /// Tokenizes the text and maps the rest. An id from `vocab_size` on is refused, here or when it is read.
  /// The text's tokens are kept in `store`, or else in memory.
  Corpus(const std::vector<DataFile>& files, const Tokenizer& tokenizer, int64_t vocab_size,
         const ReadOptions& reading = {}, TextStore* store = nullptr);
  /// The tokens of `whole` that lie in `ranges`, joined. It has the checksums of the whole.
  Corpus(const Corpus& whole, std::span<const TokenRange> ranges);

  int64_t size() const { return parts_.empty() ? 0 : parts_.back().range.end; }
  /// The tokens of one of the files that it was made from.
  TokenRange range_of_file(size_t file) const { return parts_.at(file).range; }
  /// Fills `out` with the tokens from number `first` on.
  void read(int64_t first, std::span<int32_t> out) const;
  /// Visits the ranges of that mark which overlap `range`, in order.
  void visit(Mark mark, TokenRange range, const std::function<void(TokenRange)>& visit) const;
  /// Visits what stands alone in a row: each record of `range`, or its parts where it has sequels.
  void visit_sequences(TokenRange range, const std::function<void(TokenRange)>& visit) const;
  /// How many tokens of `range` lie in prompts.
  int64_t prompt_tokens(TokenRange range) const;

  /// "checksum" is of the ids and prompts, whatever the files' formats. Of a large corpus that is only a
  /// sample, so "text_checksum" and "tokens_checksum" then cover every id of its text and of its files of
  /// tokens.
  std::map<std::string, std::string> checksums() const;

 private:
  /// Some of the ids in a file of tokens, or in the tokenized text.
  struct Part {
    TokenRange range;
    int64_t shift;  ///< A token's number in the corpus, less its number among `ids`.
    std::span<const std::byte> ids;
    IdType type;
    MappedFile file;
    bool is_text;
  };

  std::span<const Part> parts_in(TokenRange range) const;
  void read_part(const Part& part, int64_t first, std::span<int32_t> out) const;
  void compute_checksums(const std::vector<TokenFile>& token_files, TextStore* store);

  int64_t vocab_size_;
  std::vector<Part> parts_;
  std::shared_ptr<const TokenizedText> text_;
  std::string checksum_, text_checksum_;
  std::shared_future<std::string> tokens_checksum_;  // without a store, read only if it is asked for
};

}  // namespace wg::data
