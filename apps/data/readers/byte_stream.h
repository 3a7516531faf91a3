// The bytes of a file or a pipe, unpacked if they are compressed. Internal.
#pragma once

#include <functional>
#include <optional>

#include <widegrad/apps/data/data_files.h>
#include <widegrad/core/text.h>

namespace wg::data {

class ByteStream : wg::detail::Scoped {
 public:
  /// A file whose compression is not known yet.
  explicit ByteStream(const std::filesystem::path& path) : ByteStream({.path = path}, true) {}
  /// The path of a piped file may be "-", for standard input.
  explicit ByteStream(const DataFile& file) : ByteStream(file, file.piped || !file.compression.empty()) {}

  /// What messages call it.
  const std::string& name() const { return name_; }
  /// Such as "gzip", or empty.
  const std::string& compression() const { return compression_; }
  /// The first block, until read() takes it.
  std::string_view start() const { return start_; }
  /// The next block, which is empty at the end. Refuses compressed data that is damaged or cut short.
  std::string read();
  /// Damage can garble a record well before a checksum shows it. This reads on for a while, to name that
  /// cause.
  void look_for_damage();
  /// The rest as text. It reads from this stream.
  TextReader text() {
    return {name_, [this] { return read(); }};
  }
  /// How many of the bytes as they are stored have been read.
  int64_t position() const { return position_; }

 private:
  /// Writes up to that many bytes, and says how many. Zero is the end.
  using Source = std::function<size_t(char*, size_t)>;

  ByteStream(const DataFile& file, bool unpack);
  void read_stored();
  Source through_zlib();
  Source through_libarchive();
  [[noreturn]] void refuse_damaged(std::string_view cause);

  std::string name_, compression_, start_;
  std::optional<InputFile> file_;
  Descriptor pipe_;
  std::string stored_;  // the last block of the file itself
  int64_t position_ = 0;
  Source unpack_;
  bool damaged_ = false;
  std::exception_ptr failure_;  // on its way past libarchive's C code
};

}  // namespace wg::data
