// The tokens of files of text, written to two files and mapped from there. Internal.
//
// One file has the ids. The other, the index, has blocks of the ranges of each mark, each text
// file's number of tokens, the ids' checksum, and a checksum of all that.
#pragma once

#include <array>

#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/data/token_files.h>

namespace wg::data {

/// Files of text, and how to turn them into tokens.
struct TextJob {
  std::vector<DataFile> files;
  Tokenizer tokenizer;
  int64_t vocab_size;  ///< An id from here on is refused.
  ReadOptions reading;

  int64_t bytes() const;
};

/// Told of each further stretch of bytes that has been read. It may throw, to end the work.
using OnBytes = std::function<void(int64_t)>;
using AppendBytes = std::function<void(std::span<const std::byte>)>;

/// A checksum of all that decides the tokens, with every byte of the files and none of their paths or times.
/// `tokenizer` identifies the tokenizer's own files.
std::string text_key(const TextJob& job, std::string_view tokenizer, const OnBytes& on_bytes);

void write_tokenized_text(const TextJob& job, const AppendBytes& ids, const AppendBytes& index,
                          const OnBytes& on_bytes);

class TokenizedText {
 public:
  /// Maps what write_tokenized_text() made of `job`. Refuses a damaged index, but reads no ids.
  TokenizedText(const TextJob& job, const std::filesystem::path& ids, const std::filesystem::path& index);
  /// Refuses damaged ids.
  void verify() const;

  const MappedFile& ids() const { return ids_; }
  IdType type() const { return type_; }
  /// The number of tokens of each of the job's files.
  const std::vector<int64_t>& counts() const { return counts_; }
  /// Of every id.
  const std::string& checksum() const { return checksum_; }
  /// Visits the ranges of that mark which overlap `range`, in order.
  void visit(Mark mark, TokenRange range, const std::function<void(TokenRange)>& visit) const;

 private:
  struct Block {
    std::span<const TokenRange> ranges;
    int64_t end;  ///< Of the last range, so that a search touches few pages of the map.
  };

  MappedFile ids_, index_;
  IdType type_;
  std::vector<int64_t> counts_;
  std::string checksum_;
  std::array<std::vector<Block>, kMarks.size()> blocks_;  // by mark
};

/// Keeps tokenized text out of memory.
class TextStore {
 public:
  virtual ~TextStore() = default;
  virtual TokenizedText tokens_of(const TextJob& job) = 0;
  /// checksum_of_ids(), or nothing where no run has to know the files again.
  virtual std::string checksum_of(const std::vector<TokenFile>& files) = 0;
};

[[noreturn]] void refuse_token_id(std::string_view name, int64_t number, std::string_view place, int64_t id,
                                  int64_t vocab_size);

}  // namespace wg::data
