// The tokens of several files as one sequence with random access. Internal.
#pragma once

#include <set>

#include <widegrad/apps/data/tokenized_text.h>

namespace wg::data {

class Corpus {
 public:
  /// Tokenizes the text and maps the rest. An id from `vocab_size` on is refused, here or when it is read.
  /// The text's tokens are kept in `store`, or else in memory.
  Corpus(const std::vector<DataFile>& files, const Tokenizer& tokenizer, int64_t vocab_size,
         const ReadOptions& reading = {}, TextStore* store = nullptr);
  Corpus(std::string_view text, const Tokenizer& tokenizer, int64_t vocab_size);

  int64_t size() const { return size_; }
  /// The number of the first token of a file. For the one after the last, it is size().
  int64_t start_of_file(size_t file) const { return file_starts_.at(file); }
  /// Fills `out` with the tokens from number `first` on.
  void read(int64_t first, std::span<int32_t> out) const;
  /// The prompts that overlap `range`, in order.
  std::vector<TokenRange> prompts_in(TokenRange range) const;
  /// Visits the ranges of that mark which overlap `range`, in order.
  void visit(Mark mark, TokenRange range, const std::function<void(TokenRange)>& visit) const;

  /// Of the ids and prompts, whatever the files' formats. Large corpora are sampled.
  const std::string& checksum() const { return checksum_; }
  /// Of every id of the stored text, where checksum() is only of a sample. Otherwise empty.
  const std::string& text_checksum() const { return text_checksum_; }
  const std::set<std::string>& formats() const { return formats_; }
  /// None where a file does not record them, and for stored text.
  std::optional<int64_t> documents() const { return documents_; }

 private:
  /// A file of tokens, or a stretch of tokenized text.
  struct Part {
    int64_t first, count;
    IdType type;
    std::span<const std::byte> ids;
    std::optional<MappedFile> file;
    std::vector<std::byte> owned;
    std::optional<int64_t> first_in_store;
  };

  void add_tokens(const DataFile& file);
  void add_text(const TextJob& job, const std::function<void(size_t)>& start_file);
  void add_stored_text(const TextJob& job, TextStore& store, const std::function<void(size_t)>& start_file);
  void add_chunk(const TextChunk& chunk);
  void read_part(const Part& part, int64_t first, std::span<int32_t> out) const;
  void compute_checksum();

  int64_t vocab_size_, size_ = 0;
  std::vector<Part> parts_;
  std::vector<int64_t> file_starts_;
  std::optional<TokenizedText> stored_;
  std::array<std::vector<TokenRange>, 2> marked_;  // by mark, of text that is in memory
  std::string checksum_, text_checksum_;
  std::set<std::string> formats_;
  std::optional<int64_t> documents_ = 0;
};

}  // namespace wg::data
