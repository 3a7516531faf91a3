#include <algorithm>

#include <magic.h>
#include <unicode/ucnv.h>
#include <unicode/utf8.h>

#include <widegrad/core/log.h>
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
  bytes = bytes.substr(0, 4096);
  WG_REQUIRE(!bytes.starts_with("version https://git-lfs.github.com/spec/"),
             "{}: is a Git LFS pointer; fetch the file with `git lfs pull` first", source);
  if (bytes.find('\0') == bytes.npos && !find_invalid_utf8(whole_characters(bytes))) return;
  // The other kinds that libmagic knows have signatures so short that token ids match them.
  const std::string kind = file_kind(bytes);
  for (const char* packed : {"gzip", "Zstandard", "XZ", "bzip2", "LZ4", "7-zip", "Zip", "POSIX tar",
                             "Apache Parquet", "NumPy", "PDF"}) {
    WG_REQUIRE(!kind.starts_with(packed), "{}: cannot be read as it is ({}); unpack or convert it first",
               source, kind.substr(0, kind.find_last_not_of(' ') + 1));
  }
}

std::string_view whole_characters(std::string_view bytes) {
  int64_t length = std::ssize(bytes);  // signed, because the macro counts back past zero
  U8_TRUNCATE_IF_INCOMPLETE(reinterpret_cast<const uint8_t*>(bytes.data()), 0, length);
  return bytes.substr(0, length);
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

const char* byte_order_mark(std::string_view bytes, int* length) {
  UErrorCode status = U_ZERO_ERROR;
  const char* found =
      ucnv_detectUnicodeSignature(bytes.data(), static_cast<int>(bytes.size()), length, &status);
  // ICU also knows encodings that nobody saves, whose marks can be ordinary text.
  const std::string_view name = std::string_view(found != nullptr ? found : "").substr(0, 6);
  return name == "UTF-8" || name == "UTF-16" || name == "UTF-32" ? found : nullptr;
}

bool TextReader::append_to(std::string& text) {
  const std::string block = file_ ? file_->read(1 << 17) : next_();
  UErrorCode status = U_ZERO_ERROR;
  int mark = 0;
  if (line_ == 0) {
    line_ = 1;
    const char* encoding = byte_order_mark(block, &mark);
    if (encoding == nullptr) {
      mark = 0;
      require_unpacked(block, source_);
      constexpr const char* kAdvice = "if it is UTF-16 with no byte-order mark, save it as UTF-8";
      WG_REQUIRE(block.find('\0') > 1, "{}: starts with a zero byte; {}", source_, kAdvice);
      if (block.find('\0') != block.npos) logging::warning("{}: has zero bytes; {}", source_, kAdvice);
    } else if (encoding != std::string_view("UTF-8")) {
      from_ = {ucnv_open(encoding, &status), ucnv_close};
      to_ = {ucnv_open("UTF-8", &status), ucnv_close};
      ucnv_setToUCallBack(from_.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
    }
  }
  if (!from_) {
    text.append(block, mark);
    return !block.empty();
  }
  std::string out(2 * block.size() + 8, '\0');
  char* end = out.data();
  const char* in = block.data() + mark;
  UChar pivot[1024], *taken = pivot, *given = pivot;
  ucnv_convertEx(to_.get(), from_.get(), &end, end + out.size(), &in, block.data() + block.size(), pivot,
                 &taken, &given, std::end(pivot), false, block.empty(), &status);
  line_ += std::count(out.data(), end, '\n') + std::count(taken, given, u'\n');
  WG_REQUIRE(U_SUCCESS(status), "{}: line {} is not valid UTF-16 or UTF-32{}; save the file as UTF-8",
             source_, line_, block.empty() ? ": it is cut short" : "");
  text.append(out.data(), end);
  return !block.empty();
}

std::string read_text(const std::filesystem::path& path, int64_t limit) {
  std::string text;
  for (TextReader reader(path, limit); reader.append_to(text);) continue;
  require_utf8(text, path.string());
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
