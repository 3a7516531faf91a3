// Turning bytes into text, and making text safe to show.
#pragma once

#include <functional>
#include <optional>

#include <widegrad/core/file.h>

namespace wg {

/// Refuses, by its kind, the start of a compressed file, an archive, Parquet, NumPy, PDF or a Git LFS
/// pointer. `source` names it in the message.
void require_unpacked(std::string_view bytes, std::string_view source);

/// Takes a character off the front of `text`, which is not empty. For malformed bytes it takes those that one
/// U+FFFD stands for, and gives -1.
int32_t take_character(std::string_view& text);

/// `bytes` without a last UTF-8 character that is only begun.
std::string_view whole_characters(std::string_view bytes);

/// The offset of the first byte that is not part of a well-formed UTF-8 character.
std::optional<int64_t> find_invalid_utf8(std::string_view text);

/// Refuses text that is not UTF-8, with the line and byte of the fault. `text` may be a later part of
/// `source`.
void require_utf8(std::string_view text, std::string_view source, int64_t first_line = 1,
                  int64_t first_byte = 0);

/// `bytes` with U+FFFD for each malformed sequence.
std::string replace_invalid_utf8(std::string_view bytes);

bool has_byte_order_mark(std::string_view bytes);

/// A file's text, a block at a time. A byte-order mark is dropped, and what it announces is converted to
/// UTF-8. Other bytes are neither changed nor validated.
class TextReader {
 public:
  explicit TextReader(const std::filesystem::path& path, int64_t limit = INT64_MAX)
      : source_(path), file_(std::in_place, path, limit) {}
  /// Reads the blocks that `next` gives, up to an empty one. The first holds any byte-order mark whole.
  TextReader(std::string source, std::function<std::string()> next)
      : source_(std::move(source)), next_(std::move(next)) {}

  /// Appends the next block's text. False at the end.
  bool append_to(std::string& text);
  /// Only for a reader of a path.
  const InputFile& file() const { return file_.value(); }

 private:
  /// Returns the size of the byte-order mark.
  size_t start(std::string_view block);
  void convert(std::string& text, bool ended);

  std::string source_;
  std::optional<InputFile> file_;
  std::function<std::string()> next_;
  int64_t line_ = 0;                 // 0 before the first block
  std::shared_ptr<void> converter_;  // an iconv_t, for text that is not UTF-8
  std::string pending_;              // bytes that are yet to be converted
};

/// A small file of text, such as a config, as valid UTF-8.
std::string read_text(const std::filesystem::path& path, int64_t limit = INT64_MAX);

/// `text` made safe for a terminal: malformed bytes, and control characters other than `kept`, are escaped.
/// So are Unicode's controls of direction, and its invisible characters but for joiners. Text whose line ends
/// are kept is prose, in which the invisible characters that writing needs stay too.
std::string printable(std::string_view text, std::string_view kept = "");

/// printable(), and cut short if it is long.
std::string excerpt(std::string_view text, int64_t limit = 80);

}  // namespace wg
