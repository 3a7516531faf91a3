#include <algorithm>
#include <utility>

#include <widegrad/apps/data/questions.h>
#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/text/parallel.h>
#include <widegrad/core/log.h>

namespace wg::data {

/// A stretch of a text file, or some records.
struct TextEncoder::Piece {
  const DataFile& file;
  std::string name, text;
  int64_t first_line = 1, first_byte = 0;
  std::vector<Document> records;
  TextChunk chunk;
};

/// Reads on until `text` reaches a little past the end of its first piece, and returns that end.
size_t TextEncoder::read_piece(TextReader& reader, std::string& text, const std::string& name) const {
  // Whether a place can be cut depends on no more of the text after it than this.
  constexpr size_t kLookahead = 1024;
  bool ended = false;
  for (size_t from = kPieceBytes;; ended = !reader.append_to(text)) {
    size_t end = tokenizer_.next_cut(text, from);
    // Bytes can be cut anywhere, but each piece is checked as UTF-8.
    for (int i = 0; i < 3 && end < text.size() && (text[end] & 0xC0) == 0x80; ++i) ++end;
    if (ended || end + kLookahead < text.size()) return end;
    WG_REQUIRE(text.size() <= kMaxRecordBytes,
               "{}: has more than {} bytes with no break between words, the limit", name, kMaxRecordBytes);
    from = std::max(from + 2 * kLookahead, text.size()) - 2 * kLookahead;
  }
}

void TextEncoder::encode_text(Piece& piece) const {
  if (!tokenizer_.is_bytes()) require_utf8(piece.text, piece.name, piece.first_line, piece.first_byte);
  if (piece.first_byte == 0) piece.chunk.documents = 1;
  const std::vector<int32_t> ids =
      tokenizer_.encode(piece.text, piece.first_byte == 0 ? Place::start : Place::inside);
  const std::optional<int32_t> begin = tokenizer_.begin_of_text();
  if (marked_ && begin && piece.first_byte == 0 && (ids.empty() || ids[0] != *begin))
    piece.chunk.ids.push_back(*begin);
  piece.chunk.ids.insert(piece.chunk.ids.end(), ids.begin(), ids.end());
}

void TextEncoder::encode_records(Piece& piece) const {
  TextChunk& chunk = piece.chunk;
  for (const Document& record : piece.records) {
    chunk.documents += record.follows ? 0 : 1;
    const RecordTokens tokens = tokenize_record(record, tokenizer_, marked_);
    const int64_t first = std::ssize(chunk.ids);
    chunk.ids.insert(chunk.ids.end(), tokens.ids.begin(), tokens.ids.end());
    for (const TokenRange prompt : tokens.prompts)
      chunk.prompts.push_back({first + prompt.begin, first + prompt.end});
    if (tokens.ids.empty()) continue;
    const bool follows = record.follows && !chunk.records.empty();
    (follows ? chunk.sequels : chunk.records).push_back({first, std::ssize(chunk.ids)});
    chunk.records.back().end = std::ssize(chunk.ids);
  }
}

// A text file may be an excerpt, so only the start of another file says that it has ended.
void TextEncoder::end_text_before(const Piece& piece,
                                  const std::function<void(const DataFile&, TextChunk&)>& emit) {
  const int32_t end = tokenizer_.end_of_text().value();
  if (unended_ != nullptr && unended_ != &piece.file) {
    TextChunk ending = {.ids = {end}};
    emit(*std::exchange(unended_, nullptr), ending);
  }
  if (!piece.text.empty() && !piece.chunk.ids.empty())
    unended_ = piece.chunk.ids.back() == end ? nullptr : &piece.file;
}

void TextEncoder::flush(std::vector<Piece>& pieces,
                        const std::function<void(const DataFile&, TextChunk&)>& emit) {
  for_each_piece(std::ssize(pieces), [&](int64_t i) {
    pieces[i].text.empty() ? encode_records(pieces[i]) : encode_text(pieces[i]);
  });
  for (Piece& piece : pieces) {
    TextChunk& chunk = piece.chunk;
    const auto invalid =
        tokenizer_.is_bytes() && warned_ != &piece.file ? find_invalid_utf8(piece.text) : std::nullopt;
    if (invalid) {
      warned_ = &piece.file;
      logging::warning("{}: is not valid UTF-8 at byte {}; its bytes are used as they are", piece.name,
                       piece.first_byte + *invalid);
    }
    if (marked_ && tokenizer_.end_of_text()) end_text_before(piece, emit);
    emit(piece.file, chunk);
  }
  pieces.clear();
}

void TextEncoder::read_pieces(const DataFile& file, const std::function<void(Piece&&, size_t)>& add) const {
  ByteStream stream(file);
  DataFile found = file;
  if (file.piped) {
    const std::optional<FileFormat> format = detect_format(file.path, stream, options_);
    WG_REQUIRE(format, "{}: is binary, and in no known format", stream.name());
    found.format = *format;
  }
  int64_t reported = 0;
  const auto pass_on = [&](Piece piece, size_t size, int64_t position) {
    piece.chunk.bytes = position - std::exchange(reported, position);
    add(std::move(piece), size);
  };
  if (found.format == FileFormat::text) {
    WG_REQUIRE(options_.preferences != Preferences::pairs,
               "{}: is plain text, and DPO needs records with \"chosen\" and \"rejected\"", stream.name());
    if (has_field_flags(options_))
      logging::warning("{}: is read as plain text, which has no fields; see --format", stream.name());
    TextReader reader = stream.text();
    std::string text;
    for (int64_t line = 1, byte = 0;;) {
      const size_t end = read_piece(reader, text, stream.name());
      if (end == 0) break;
      pass_on({file, stream.name(), text.substr(0, end), line, byte}, end, stream.position());
      line += std::count(text.data(), text.data() + end, '\n');
      byte += static_cast<int64_t>(end);
      text.erase(0, end);
    }
    return;
  }
  DocumentReader reader = read_documents(found, stream, options_);
  const auto next = [&] {
    try {
      return reader.next();
    } catch (const InputError&) {
      stream.look_for_damage();
      WG_REQUIRE(
          !holds_questions(file, options_),
          "{}: holds multiple-choice questions, which only `widegrad eval` takes; to use them as text, "
          "write each as a \"prompt\" and a \"completion\"",
          stream.name());
      throw;
    }
  };
  for (bool more = true; more;) {
    Piece piece = {file};
    size_t size = 0;
    while (more && size < kPieceBytes) {
      std::vector<Document> documents = next();
      more = !documents.empty();
      for (Document& document : documents) {
        size += sizeof(Document) + document.prompt.size() + document.text.size();
        piece.records.push_back(std::move(document));
      }
    }
    pass_on(std::move(piece), size, reader.position());
  }
}

void TextEncoder::encode(std::span<const DataFile> files,
                         const std::function<void(const DataFile&, TextChunk&)>& emit) {
  // Pieces of several files share a round, so that a folder of small ones keeps every core busy too.
  const size_t pieces_per_round = std::min(16 * num_threads(), 4096);
  std::vector<Piece> pieces;
  size_t held = 0;
  for (const DataFile& file : files) {
    WG_REQUIRE(!file.holds_tokens(), "{}: holds tokens already, not text", file.path.string());
    read_pieces(file, [&](Piece&& piece, size_t size) {
      pieces.push_back(std::move(piece));
      held += size;
      // Long records make long pieces.
      if (pieces.size() < pieces_per_round && held < 16 * kPieceBytes * pieces_per_round) return;
      flush(pieces, emit);
      held = 0;
    });
  }
  flush(pieces, emit);
}

}  // namespace wg::data
