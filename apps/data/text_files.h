// Streams files of text and of records through a tokenizer, on every core. Internal.
#pragma once

#include <functional>
#include <optional>

#include <widegrad/apps/data/data_files.h>
#include <widegrad/apps/data/record_tokens.h>
#include <widegrad/core/text.h>

namespace wg::data {

/// What a range of tokens may be marked as. Ranges of one mark do not overlap each other.
enum class Mark {
  prompt,
  record,
  sequel,  ///< A sequence after its record's first: the chat up to a later answer, or a rejected side.
};
inline constexpr std::array kMarks = {Mark::prompt, Mark::record, Mark::sequel};

/// The tokens of a stretch of one file.
struct TextChunk {
  std::vector<int32_t> ids;
  std::vector<TokenRange> prompts;           ///< Within `ids`, in order.
  std::vector<TokenRange> records, sequels;  ///< Likewise.
  int64_t documents = 0;                     ///< Those that start here.
  int64_t bytes = 0;                         ///< About how much of the file this was.

  const std::vector<TokenRange>& ranges(Mark mark) const {
    return mark == Mark::prompt ? prompts : mark == Mark::record ? records : sequels;
  }
};

/// A text file is one document, and so is each record. Empty documents are skipped.
class TextEncoder {
 public:
  /// Documents that are `marked` get the beginning and end tokens that training has: see docs/data.md.
  explicit TextEncoder(Tokenizer tokenizer, ReadOptions options = {}, bool marked = true)
      : tokenizer_(std::move(tokenizer)), options_(std::move(options)), marked_(marked) {}

  /// Passes on the chunks in order, and holds only a few at a time. Files of tokens are refused.
  void encode(std::span<const DataFile> files, const std::function<void(const DataFile&, TextChunk&)>& emit);

 private:
  struct Piece;
  size_t read_piece(TextReader& reader, std::string& text, const std::string& name) const;
  /// Calls `add` with each piece of the file and its size.
  void read_pieces(const DataFile& file, const std::function<void(Piece&&, size_t)>& add) const;
  void encode_text(Piece& piece) const;
  void encode_records(Piece& piece) const;
  void end_text_before(const Piece& piece, const std::function<void(const DataFile&, TextChunk&)>& emit);
  void flush(std::vector<Piece>& pieces, const std::function<void(const DataFile&, TextChunk&)>& emit);

  Tokenizer tokenizer_;
  ReadOptions options_;
  bool marked_;
  const DataFile* unended_ = nullptr;  // a text file that gets an end token if another file follows
  const DataFile* warned_ = nullptr;   // of invalid UTF-8
};

}  // namespace wg::data
