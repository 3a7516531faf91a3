// Turning bytes into text, and making text safe to show. ICU and libmagic do the work.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace wg {

/// Refuses, by its kind, the start of a compressed file, an archive, Parquet, NumPy, PDF or a Git LFS
/// pointer. `source` names it in the message. Bytes that are not text take about 0.2 ms.
void require_unpacked(std::string_view bytes, std::string_view source);

/// The length of the UTF-8 character that starts `text`: 0 if it is malformed, -1 if `text` ends inside it.
int utf8_length(std::string_view text);

/// The offset of the first byte that is not part of a well-formed UTF-8 character.
std::optional<int64_t> find_invalid_utf8(std::string_view text);

/// Refuses text that is not UTF-8, with the line and byte of the fault. `text` may be a later part of
/// `source`.
void require_utf8(std::string_view text, std::string_view source, int64_t first_line = 1,
                  int64_t first_byte = 0);

/// `bytes` with U+FFFD for each malformed sequence.
std::string replace_invalid_utf8(std::string_view bytes);

bool has_byte_order_mark(std::string_view bytes);

/// Turns a file's bytes into text, a block at a time. A byte-order mark is dropped, and what it announces is
/// converted to UTF-8. Other bytes are neither changed nor validated.
class TextDecoder {
 public:
  explicit TextDecoder(std::string source) : source_(std::move(source)) {}

  /// Appends the next block's text. The first block is a few bytes at least; an empty one ends the file.
  void decode(std::string_view bytes, std::string& text);

 private:
  struct Converter;
  std::string source_;
  bool started_ = false;
  std::shared_ptr<Converter> converter_;
};

/// The same for a whole file. The result is a view of `buffer`.
std::string_view decode_text(std::string_view bytes, std::string_view source, std::string& buffer);

/// A small file of text, such as a config, as valid UTF-8.
std::string read_text(const std::filesystem::path& path, int64_t limit = INT64_MAX);

/// `text` made safe for a terminal: malformed bytes, and control characters other than `kept`, are escaped.
std::string printable(std::string_view text, std::string_view kept = "");

/// printable(), and cut short if it is long.
std::string excerpt(std::string_view text, int64_t limit = 80);

}  // namespace wg
