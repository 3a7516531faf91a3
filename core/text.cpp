#include <algorithm>
#include <bit>

#include <iconv.h>

#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg {
namespace {

using namespace std::string_view_literals;

/// Bytes by which a file says what it is.
struct Signature {
  const char* name;
  std::string_view bytes;
  size_t offset = 0;
};

/// By iconv's names. The mark of UTF-32LE starts with that of UTF-16LE.
constexpr Signature kByteOrderMarks[] = {{"UTF-8", "\xEF\xBB\xBF"},
                                         {"UTF-32LE", "\xFF\xFE\0\0"sv},
                                         {"UTF-32BE", "\0\0\xFE\xFF"sv},
                                         {"UTF-16LE", "\xFF\xFE"},
                                         {"UTF-16BE", "\xFE\xFF"}};

/// These only put a name to a file that is refused.
constexpr Signature kPackedFiles[] = {{"gzip compressed data", "\x1F\x8B\x08"},
                                      {"Zstandard compressed data", "\x28\xB5\x2F\xFD"},
                                      {"XZ compressed data", "\xFD\x37zXZ"},
                                      {"bzip2 compressed data", "1AY&SY", 4},
                                      {"LZ4 compressed data", "\x04\x22\x4D\x18"},
                                      {"7-zip archive data", "7z\xBC\xAF\x27\x1C"},
                                      {"Zip archive data", "PK\x03\x04"},
                                      {"POSIX tar archive", "ustar", 257},
                                      {"Apache Parquet", "PAR1"},
                                      {"NumPy array", "\x93NUMPY"},
                                      {"PDF document", "%PDF-"}};

const Signature* find_signature(std::span<const Signature> known, std::string_view bytes) {
  const auto found = std::ranges::find_if(known, [&](const Signature& signature) {
    return bytes.substr(std::min(signature.offset, bytes.size())).starts_with(signature.bytes);
  });
  return found != known.end() ? &*found : nullptr;
}

/// Of the character that starts with this byte, which is not ASCII. 0 if none does.
size_t character_size(uint8_t lead) { return lead < 0xC2 || lead > 0xF4 ? 0 : std::countl_one(lead); }

/// take_character(), in a form that the loops here can inline.
inline int32_t take_next(std::string_view& text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  text.remove_prefix(1);
  if (lead < 0x80) return lead;
  const size_t size = character_size(lead);
  if (size == 0) return -1;
  int32_t code = lead & (0x7F >> size);
  // The second byte's range rules out overlong forms, surrogates, and what lies past U+10FFFF.
  uint8_t low = lead == 0xE0   ? 0xA0
                : lead == 0xF0 ? 0x90
                               : 0x80,
          high = lead == 0xED   ? 0x9F
                 : lead == 0xF4 ? 0x8F
                                : 0xBF;
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    const uint8_t byte = text.empty() ? 0 : text[0];
    if (byte < low || byte > high) return -1;
    code = code << 6 | (byte & 0x3F);
    text.remove_prefix(1);
  }
  return code;
}

using CodeRange = std::pair<int32_t, int32_t>;

/// Controls, and what changes the order or the lines of the text after it.
constexpr CodeRange kControls[] = {
    {-1, 0x1F}, {0x7F, 0x9F}, {0x2028, 0x202E}, {0x2066, 0x206F}, {0xFFF9, 0xFFFB}};
/// Hyphens and spaces of no width, the marks of right-to-left writing, and the tags of some flags.
constexpr CodeRange kInvisibles[] = {{0xAD, 0xAD},     {0x61C, 0x61C},    {0x180E, 0x180E},
                                     {0x200B, 0x200B}, {0x200E, 0x200F},  {0x2060, 0x2064},
                                     {0xFEFF, 0xFEFF}, {0xE0000, 0xE007F}};

bool is_among(int32_t code, std::span<const CodeRange> ranges) {
  return std::ranges::any_of(
      ranges, [&](const CodeRange& range) { return range.first <= code && code <= range.second; });
}

}  // namespace

int32_t take_character(std::string_view& text) { return take_next(text); }

void require_unpacked(std::string_view bytes, std::string_view source) {
  bytes = bytes.substr(0, 4096);
  WG_REQUIRE(!bytes.starts_with("version https://git-lfs.github.com/spec/"),
             "{}: is a Git LFS pointer; fetch the file with `git lfs pull` first", source);
  if (bytes.find('\0') == bytes.npos && !find_invalid_utf8(whole_characters(bytes))) return;
  if (const Signature* packed = find_signature(kPackedFiles, bytes))
    refuse("{}: cannot be read as it is ({}); unpack or convert it first", source, packed->name);
}

std::string_view whole_characters(std::string_view bytes) {
  for (size_t size = 1; size <= std::min<size_t>(bytes.size(), 3); ++size) {
    std::string_view last = bytes.substr(bytes.size() - size);
    if (character_size(last[0]) > size && take_next(last) < 0 && last.empty())
      return bytes.substr(0, bytes.size() - size);
  }
  return bytes;
}

std::optional<int64_t> find_invalid_utf8(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    if (take_next(rest) < 0) return at;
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

bool has_byte_order_mark(std::string_view bytes) { return find_signature(kByteOrderMarks, bytes) != nullptr; }

size_t TextReader::start(std::string_view block) {
  line_ = 1;
  const Signature* mark = find_signature(kByteOrderMarks, block);
  if (mark == nullptr) {
    require_unpacked(block, source_);
    constexpr const char* kAdvice = "if it is UTF-16 with no byte-order mark, save it as UTF-8";
    WG_REQUIRE(block.find('\0') > 1, "{}: starts with a zero byte; {}", source_, kAdvice);
    if (block.find('\0') != block.npos) logging::warning("{}: has zero bytes; {}", source_, kAdvice);
    return 0;
  }
  if (mark->name != "UTF-8"sv) {
    const iconv_t converter = iconv_open("UTF-8", mark->name);
    WG_REQUIRE(reinterpret_cast<intptr_t>(converter) != -1,
               "{}: is {}, which the C library here cannot convert; save the file as UTF-8", source_,
               mark->name);
    converter_ = {converter, iconv_close};
  }
  return mark->bytes.size();
}

void TextReader::convert(std::string& text, bool ended) {
  std::string out(2 * pending_.size(), '\0');
  char *in = pending_.data(), *end = out.data();
  size_t left = pending_.size(), room = out.size();
  // EINVAL says that the bytes end inside a character.
  const bool valid =
      iconv(converter_.get(), &in, &left, &end, &room) != SIZE_MAX || (errno == EINVAL && !ended);
  line_ += std::count(out.data(), end, '\n');
  WG_REQUIRE(valid, "{}: line {} is not valid UTF-16 or UTF-32{}; save the file as UTF-8", source_, line_,
             ended ? ": it is cut short" : "");
  text.append(out.data(), end);
  pending_.erase(0, pending_.size() - left);
}

bool TextReader::append_to(std::string& text) {
  const std::string block = file_ ? file_->read(1 << 17) : next_();
  const size_t mark = line_ == 0 ? start(block) : 0;
  (converter_ ? pending_ : text).append(block, mark);
  if (converter_) convert(text, block.empty());
  return !block.empty();
}

std::string read_text(const std::filesystem::path& path, int64_t limit) {
  std::string text;
  for (TextReader reader(path, limit); reader.append_to(text);) continue;
  require_utf8(text, path.string());
  return text;
}

std::string printable(std::string_view text, std::string_view kept) {
  const bool prose = kept.find('\n') != kept.npos;
  std::string shown;
  while (!text.empty()) {
    const std::string_view before = text;
    const int32_t code = take_character(text);
    const std::string_view bytes = before.substr(0, before.size() - text.size());
    const bool visible = !is_among(code, kControls) && (prose || !is_among(code, kInvisibles));
    if (visible || kept.find(bytes) != kept.npos) {
      shown += bytes;
    } else if (code == '\n' || code == '\t' || code == '\r') {
      shown += code == '\n' ? "\\n" : code == '\t' ? "\\t" : "\\r";
    } else if (code > 0xFFFF) {
      shown += fmt::format("\\U{:08X}", code);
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
