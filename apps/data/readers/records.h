// One reader of records, behind which JSON, CSV and Parquet differ. Internal.
#pragma once

#include <vector>

#include <widegrad/apps/data/read_options.h>
#include <widegrad/apps/data/readers/byte_stream.h>

namespace wg::data {

/// Of one record, once unpacked.
inline constexpr size_t kMaxRecordBytes = 100'000'000;

/// How many rows may stand above a table's header.
inline constexpr int kMaxTitleRows = 20;

/// A key or column, and what one record has there.
struct Field {
  enum class Kind { text, null, other };

  std::string key;
  Kind kind;
  std::string value;      ///< The text, if the key is wanted. For any other kind, words such as "a list".
  std::string json = {};  ///< A wanted value of another kind than text or null.
  bool is_cell = false;   ///< Of CSV, which has no null but a blank.
};

struct Record {
  int64_t place;  ///< The line that it starts on, or its row in Parquet.
  std::vector<Field> fields;
  std::string fault;       ///< Why it could not be read, as in "is not valid JSON".
  int64_t more_lines = 0;  ///< Those after the first, which are lost with a bad record.
};

/// A fault that the reader can get past is in the record. Any other is refused.
class RecordReader {
 public:
  virtual ~RecordReader() = default;

  /// None at the end.
  virtual std::optional<Record> next() = 0;
  /// How many bytes of the file have been read, or about that.
  virtual int64_t position() const = 0;
  /// What Record::place counts.
  virtual std::string_view unit() const { return "line"; }
};

/// JSON Lines, objects over several lines, or an array of objects. The arguments outlive the reader.
std::unique_ptr<RecordReader> read_json(ByteStream& stream, const ReadOptions& options);
/// The header says what separates cells. `usual` decides only for a table of one column.
std::unique_ptr<RecordReader> read_csv(ByteStream& stream, const ReadOptions& options, char usual);
/// `path` is the stream's file, or empty for a pipe.
std::unique_ptr<RecordReader> read_parquet(ByteStream& stream, const ReadOptions& options,
                                           const std::filesystem::path& path);

/// The text of a stream from the record in hand on.
class RecordText {
 public:
  explicit RecordText(ByteStream& stream) : stream_(stream), reader_(stream.text()) {}

  /// A zero byte follows it.
  std::string_view rest() const { return std::string_view(text_).substr(at_); }
  char* data() { return text_.data() + at_; }
  /// The line that rest() starts on. LF, CRLF and CR each end one.
  int64_t line() const { return line_; }
  const ByteStream& stream() const { return stream_; }

  /// Makes rest() about twice as long. False at the end of the stream. Refuses a record past the limit.
  bool grow();
  /// Refuses a record of `size` bytes if that is past the limit.
  void require_fits(size_t size) const;
  /// The offset after the first line end from `from` on, or the size of rest() where the stream has no more.
  size_t end_of_line(size_t from = 0);
  void skip(size_t size);

 private:
  ByteStream& stream_;
  TextReader reader_;
  std::string text_;
  size_t at_ = 0;
  int64_t line_ = 1;
  bool ended_ = false, after_cr_ = false;
};

}  // namespace wg::data
