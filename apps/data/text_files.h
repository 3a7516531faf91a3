// Streams files of text and of records through a tokenizer, on every core. Internal.
#pragma once

#include <functional>
#include <optional>

#include <widegrad/apps/data/data_files.h>
#include <widegrad/apps/data/tokenizer.h>
#include <widegrad/core/text.h>

namespace wg::data {

/// Tokens [begin, end).
struct TokenRange {
  int64_t begin, end;
};

/// The tokens of a stretch of one file.
struct TextChunk {
  std::vector<int32_t> ids;
  std::vector<TokenRange> prompts;  ///< Within `ids`, in order.
  int64_t documents = 0;            ///< Those that start here.
  int64_t bytes = 0;                ///< About how much of the file this was.
};

/// A text file is one document, and so is each record. Empty documents are skipped.
class TextEncoder {
 public:
  /// `separator` goes between each two documents, across all the files that this encoder is given.
  TextEncoder(Tokenizer tokenizer, std::optional<int32_t> separator,
              ReadOptions options = {.rules = Rules::first})
      : tokenizer_(std::move(tokenizer)), separator_(separator), options_(std::move(options)) {}

  /// Passes on the chunks in order, and holds only a few at a time. Files of tokens are refused.
  void encode(std::span<const DataFile> files, const std::function<void(const DataFile&, TextChunk&)>& emit);

 private:
  struct Piece;
  size_t read_piece(TextReader& reader, std::string& text, const std::string& name) const;
  /// Calls `add` with each piece of the file and its size.
  void read_pieces(const DataFile& file, const std::function<void(Piece&&, size_t)>& add) const;
  void encode_text(Piece& piece) const;
  void encode_records(Piece& piece) const;
  void start_document(TextChunk& chunk) const;
  void flush(std::vector<Piece>& pieces, const std::function<void(const DataFile&, TextChunk&)>& emit);

  Tokenizer tokenizer_;
  std::optional<int32_t> separator_;
  ReadOptions options_;
  bool started_ = false;
  const DataFile* warned_ = nullptr;  // of invalid UTF-8
};

}  // namespace wg::data
