#include <algorithm>

#include <magic.h>
#include <unicode/ucnv.h>
#include <unicode/utf8.h>

#include <widegrad/core/file.h>
#include <widegrad/core/text.h>

namespace wg {
namespace {

/// Takes a character off the front of `text`, or the malformed bytes that one U+FFFD stands for, which give
/// -1.
UChar32 take_character(std::string_view& text) {
  UChar32 code = 0;
  size_t length = 0;
  U8_NEXT(text.data(), length, text.size(), code);
  text.remove_prefix(length);
  return code;
}

/// Such as "gzip compressed data", without the details that follow.
std::string file_kind(std::string_view bytes) {
  thread_local const std::unique_ptr<magic_set, decltype(&magic_close)> magic(magic_open(MAGIC_NO_CHECK_TEXT),
                                                                              magic_close);
  thread_local const bool loaded = magic_load(magic.get(), nullptr) == 0;
  WG_ENSURE(loaded, "libmagic cannot load its database; install it, or set MAGIC to the path of magic.mgc");
  const char* found = magic_buffer(magic.get(), bytes.data(), bytes.size());
  const std::string kind = found != nullptr ? found : "";
  // libmagic takes any file for gzip that has its first two bytes, which are also a token id.
  return kind.find("reserved method") == kind.npos ? kind.substr(0, kind.find_first_of(",(")) : "";
}

}  // namespace

void require_unpacked(std::string_view bytes, std::string_view source) {
  bytes = bytes.substr(0, 512);
  WG_REQUIRE(!bytes.starts_with("version https://git-lfs.github.com/spec/"),
             "{}: is a Git LFS pointer; fetch the file with `git lfs pull` first", source);
  if (bytes.find('\0') == bytes.npos && utf8_length(bytes.substr(find_invalid_utf8(bytes).value_or(0))) != 0)
    return;
  // The other kinds that libmagic knows have signatures so short that token ids match them.
  const std::string kind = file_kind(bytes);
  for (const char* packed : {"gzip", "Zstandard", "XZ", "bzip2", "LZ4", "7-zip", "Zip", "POSIX tar",
                             "Apache Parquet", "NumPy", "PDF"}) {
    WG_REQUIRE(!kind.starts_with(packed), "{}: cannot be read as it is ({}); unpack or convert it first",
               source, kind.substr(0, kind.find_last_not_of(' ') + 1));
  }
}

int utf8_length(std::string_view text) {
  std::string_view rest = text;
  if (text.empty()) return -1;
  if (take_character(rest) >= 0) return static_cast<int>(text.size() - rest.size());
  return rest.empty() && U8_IS_LEAD(text[0]) ? -1 : 0;
}

std::optional<int64_t> find_invalid_utf8(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    if (take_character(rest) < 0) return at;
  }
  return std::nullopt;
}

void require_utf8(std::string_view text, std::string_view source, int64_t first_line, int64_t first_byte) {
  if (const auto at = find_invalid_utf8(text)) {
    refuse(
        "{}: line {} is not valid UTF-8 (0x{:02X} at byte {}); convert it, as with `iconv -f CP1252 -t "
        "UTF-8`",
        source, first_line + std::ranges::count(text.substr(0, *at), '\n'), static_cast<uint8_t>(text[*at]),
        first_byte + *at);
  }
}

std::string replace_invalid_utf8(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const std::string_view before = bytes;
    text += take_character(bytes) < 0 ? "\uFFFD" : before.substr(0, before.size() - bytes.size());
  }
  return text;
}

bool has_byte_order_mark(std::string_view bytes) {
  UErrorCode status = U_ZERO_ERROR;
  return ucnv_detectUnicodeSignature(bytes.data(), std::min<size_t>(bytes.size(), 8), nullptr, &status) !=
         nullptr;
}

struct TextDecoder::Converter {
  explicit Converter(const char* name)
      : encoding(name), from(ucnv_open(name, &status)), to(ucnv_open("UTF-8", &status)) {
    ucnv_setToUCallBack(from.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  }

  const char* encoding;
  UErrorCode status = U_ZERO_ERROR;
  icu::LocalUConverterPointer from, to;
  UChar pivot[1024], *pivot_begin = pivot, *pivot_end = pivot;
  int64_t line = 1;
};

void TextDecoder::decode(std::string_view bytes, std::string& text) {
  const bool last = bytes.empty();
  if (!std::exchange(started_, true) && !last) {
    UErrorCode status = U_ZERO_ERROR;
    int mark = 0;
    const char* encoding =
        ucnv_detectUnicodeSignature(bytes.data(), std::min<size_t>(bytes.size(), 8), &mark, &status);
    if (encoding != nullptr && encoding != std::string_view("UTF-8"))
      converter_ = std::make_shared<Converter>(encoding);
    if (encoding == nullptr) require_unpacked(bytes, source_);
    WG_REQUIRE(encoding != nullptr || bytes.substr(0, 2).find('\0') == bytes.npos,
               "{}: starts with a zero byte; if it is UTF-16 with no byte-order mark, save it as UTF-8",
               source_);
    bytes.remove_prefix(mark);
  }
  if (!converter_) return void(text += bytes);
  Converter& c = *converter_;
  std::string out(2 * bytes.size() + 8, '\0');
  char* end = out.data();
  const char* in = last ? "" : bytes.data();
  ucnv_convertEx(c.to.getAlias(), c.from.getAlias(), &end, end + out.size(), &in, in + bytes.size(), c.pivot,
                 &c.pivot_begin, &c.pivot_end, std::end(c.pivot), false, static_cast<UBool>(last), &c.status);
  c.line += std::count(out.data(), end, '\n') + std::count(c.pivot_begin, c.pivot_end, u'\n');
  WG_REQUIRE(U_SUCCESS(c.status), "{}: line {} is not valid {}{}; save the file as UTF-8", source_, c.line,
             c.encoding, last ? ": it is cut short" : "");
  text.append(out.data(), end);
}

std::string_view decode_text(std::string_view bytes, std::string_view source, std::string& buffer) {
  constexpr size_t kBlock = size_t{1} << 20;
  TextDecoder decoder{std::string(source)};
  buffer.clear();
  for (size_t at = 0; at < bytes.size(); at += kBlock) decoder.decode(bytes.substr(at, kBlock), buffer);
  decoder.decode("", buffer);
  return buffer;
}

std::string read_text(const std::filesystem::path& path, int64_t limit) {
  std::string text;
  require_utf8(decode_text(read_file(path, limit), path.string(), text), path.string());
  return text;
}

std::string printable(std::string_view text, std::string_view kept) {
  std::string shown;
  while (!text.empty()) {
    const std::string_view before = text;
    const UChar32 code = take_character(text);
    const std::string_view bytes = before.substr(0, before.size() - text.size());
    if ((code >= ' ' && (code < 0x7F || code > 0x9F)) || kept.find(bytes) != kept.npos) {
      shown += bytes;
    } else if (code == '\n' || code == '\t' || code == '\r') {
      shown += code == '\n' ? "\\n" : code == '\t' ? "\\t" : "\\r";
    } else if (code >= 0x7F) {
      shown += fmt::format("\\u{:04X}", code);  // JSON leaves these as they are, and stays valid with this
    } else {
      for (const char byte : bytes) shown += fmt::format("\\x{:02X}", static_cast<uint8_t>(byte));
    }
  }
  return shown;
}

std::string excerpt(std::string_view text, int64_t limit) {
  std::string_view rest = text;
  while (!rest.empty() && std::ssize(text) - std::ssize(rest) < limit) take_character(rest);
  return printable(text.substr(0, text.size() - rest.size())) + (rest.empty() ? "" : "...");
}

}  // namespace wg
