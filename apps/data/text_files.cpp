#include <algorithm>
#include <utility>

#include <widegrad/apps/data/parallel.h>
#include <widegrad/apps/data/text_files.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

/// JSON has no bare CR inside a string, so one can end a line just as LF and CRLF do.
size_t find_line_end(std::string_view text, size_t from) {
  const auto is_end = [](char c) { return c == '\n' || c == '\r'; };
  return std::find_if(text.begin() + std::min(from, text.size()), text.end(), is_end) - text.begin();
}

/// The offset after the line end at `at`.
size_t skip_line_end(std::string_view text, size_t at) {
  return std::min(text.size(), at + (text.substr(at).starts_with("\r\n") ? 2 : 1));
}

int64_t count_line_ends(std::string_view text) {
  int64_t count = 0;
  for (size_t at = 0; (at = find_line_end(text, at)) < text.size(); at = skip_line_end(text, at)) ++count;
  return count;
}

struct Record {
  std::string prompt, text;
};

Record parse_record(std::string_view line, const std::string& source) {
  WG_REQUIRE(!line.starts_with('['), "{}: is a JSON array, not JSON Lines; convert it with `jq -c '.[]'`",
             source);
  WG_REQUIRE(line != "{", "{}: starts an object of several lines; put each on one line with `jq -c .`",
             source);
  const Json record = Json::parse(line, source);
  if (record.has("prompt") && record.has("completion")) {
    if (record.has("text"))
      record.reject(R"(has "text" as well as "prompt" and "completion"; keep one form)");
    return {record.get<std::string>("prompt"), record.get<std::string>("completion")};
  }
  if (record.has("text")) return {"", record.get<std::string>("text")};
  std::string keys;
  for (const auto& [key, value] : record.members()) {
    keys += fmt::format("{}\"{}\"{}", keys.empty() ? "" : ", ", key, value.is_null() ? " (null)" : "");
  }
  record.reject(fmt::format(R"(needs "text", or "prompt" and "completion", but has {})",
                            keys.empty() ? "no keys" : excerpt(keys, 200)));
}

}  // namespace

struct TextEncoder::Piece {
  const DataFile& file;
  std::string text;
  int64_t first_line, first_byte;
  TextChunk chunk;

  void require_utf8() const { wg::require_utf8(text, file.path.string(), first_line, first_byte); }
};

/// Reads on until `text` reaches a little past the end of its first piece, and returns that end.
size_t TextEncoder::read_piece(TextReader& reader, bool records, std::string& text,
                               const std::string& name) const {
  // Whether a place can be cut depends on no more of the text after it than this.
  constexpr size_t kLookahead = 1024;
  bool ended = false;
  for (size_t from = kPieceBytes;; ended = !reader.append_to(text)) {
    size_t end = records ? skip_line_end(text, find_line_end(text, from)) : tokenizer_.next_cut(text, from);
    // Bytes can be cut anywhere, but each piece is checked as UTF-8.
    for (int i = 0; i < 3 && !records && end < text.size() && (text[end] & 0xC0) == 0x80; ++i) ++end;
    if (ended || end + kLookahead < text.size()) return end;
    WG_REQUIRE(!records || text.size() < kMaxJsonBytes + 4 * kPieceBytes,
               "{}: has a line of more than {} bytes, the limit; split it with `jq -c`", name, kMaxJsonBytes);
    from = std::max(from + 2 * kLookahead, text.size()) - 2 * kLookahead;
  }
}

// Every document gets a separator before it, and flush() takes the very first one away.
void TextEncoder::start_document(TextChunk& chunk) const {
  if (separator_) chunk.ids.push_back(*separator_);
  ++chunk.documents;
}

void TextEncoder::encode_text(Piece& piece) const {
  if (!tokenizer_.is_bytes()) piece.require_utf8();
  if (piece.first_byte == 0) start_document(piece.chunk);
  const std::vector<int32_t> ids = tokenizer_.encode(piece.text);
  piece.chunk.ids.insert(piece.chunk.ids.end(), ids.begin(), ids.end());
}

void TextEncoder::encode_records(Piece& piece) const {
  piece.require_utf8();
  const std::string_view text = piece.text;
  std::vector<int32_t>& ids = piece.chunk.ids;
  int64_t number = piece.first_line;
  for (size_t at = 0, end = 0; at < text.size(); at = skip_line_end(text, end), ++number) {
    end = find_line_end(text, at);
    std::string_view line = text.substr(at, end - at);
    line.remove_prefix(std::min(line.size(), line.find_first_not_of(" \t")));
    if (line.empty()) continue;
    const Record record = parse_record(line, fmt::format("{}: line {}", piece.file.path.string(), number));
    if (record.prompt.empty() && record.text.empty()) continue;
    start_document(piece.chunk);
    const std::vector<int32_t> prompt = tokenizer_.encode(record.prompt),
                               rest = tokenizer_.encode(record.text);
    if (!prompt.empty())
      piece.chunk.prompts.push_back({std::ssize(ids), std::ssize(ids) + std::ssize(prompt)});
    ids.insert(ids.end(), prompt.begin(), prompt.end());
    ids.insert(ids.end(), rest.begin(), rest.end());
  }
}

void TextEncoder::flush(std::vector<Piece>& pieces,
                        const std::function<void(const DataFile&, TextChunk&)>& emit) {
  for_each_piece(std::ssize(pieces), [&](int64_t i) {
    pieces[i].file.format == FileFormat::json_lines ? encode_records(pieces[i]) : encode_text(pieces[i]);
  });
  for (Piece& piece : pieces) {
    TextChunk& chunk = piece.chunk;
    const auto invalid =
        tokenizer_.is_bytes() && warned_ != &piece.file ? find_invalid_utf8(piece.text) : std::nullopt;
    if (invalid) {
      warned_ = &piece.file;
      logging::warning("{}: is not valid UTF-8 at byte {}; its bytes are used as they are",
                       piece.file.path.string(), piece.first_byte + *invalid);
    }
    if (chunk.documents > 0 && !std::exchange(started_, true) && separator_) {
      chunk.ids.erase(chunk.ids.begin());
      for (TokenRange& prompt : chunk.prompts) prompt = {prompt.begin - 1, prompt.end - 1};
    }
    chunk.bytes = std::clamp<int64_t>(piece.file.bytes - piece.first_byte, 0, std::ssize(piece.text));
    emit(piece.file, chunk);
  }
  pieces.clear();
}

void TextEncoder::encode(std::span<const DataFile> files,
                         const std::function<void(const DataFile&, TextChunk&)>& emit) {
  // Pieces of several files share a round, so that a folder of small ones keeps every core busy too.
  const size_t pieces_per_round = std::min(16 * num_threads(), 4096);
  std::vector<Piece> pieces;
  for (const DataFile& file : files) {
    WG_REQUIRE(!file.holds_tokens(), "{}: holds tokens already, not text", file.path.string());
    TextReader reader(file.path);
    const bool records = file.format == FileFormat::json_lines;
    std::string text;
    for (int64_t line = 1, byte = 0;;) {
      const size_t end = read_piece(reader, records, text, file.path);
      if (end == 0) break;
      reader.file().require_unchanged();
      const Piece& piece = pieces.emplace_back(Piece{file, text.substr(0, end), line, byte});
      text.erase(0, end);
      line += records ? count_line_ends(piece.text) : std::ranges::count(piece.text, '\n');
      byte += std::ssize(piece.text);
      if (pieces.size() == pieces_per_round) flush(pieces, emit);
    }
  }
  flush(pieces, emit);
}

}  // namespace wg::data
