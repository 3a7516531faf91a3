#include <algorithm>
#include <span>
#include <vector>

#include <utf8proc.h>

#include <widegrad/apps/text/unicode.h>
#include <widegrad/core/error.h>

namespace wg::data {
namespace {

struct CodeRange {
  int32_t first, last;
};

// Hugging Face's tokenizers 0.23 takes its patterns' classes from Unicode 16, its Digits step from Unicode 17
// and NFC from Unicode 9, while PCRE2 10.42 knows Unicode 14 and utf8proc 2.8 knows Unicode 15. These tables
// make up the differences, and tests/peers/test_tokenizers.py compares every character.
constexpr CodeRange kLettersOfUnicode16[] = {
    {0x1C89, 0x1C8A},   {0xA7CB, 0xA7CD},   {0xA7DA, 0xA7DC},   {0x105C0, 0x105F3}, {0x10D4A, 0x10D65},
    {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x1123F, 0x11240}, {0x11380, 0x11389}, {0x1138B, 0x1138B},
    {0x1138E, 0x1138E}, {0x11390, 0x113B5}, {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3},
    {0x11BC0, 0x11BE0}, {0x11F02, 0x11F02}, {0x11F04, 0x11F10}, {0x11F12, 0x11F33}, {0x1342F, 0x1342F},
    {0x13441, 0x13446}, {0x13460, 0x143FA}, {0x16100, 0x1611D}, {0x16D40, 0x16D6C}, {0x18CFF, 0x18CFF},
    {0x1B132, 0x1B132}, {0x1B155, 0x1B155}, {0x1DF25, 0x1DF2A}, {0x1E030, 0x1E06D}, {0x1E4D0, 0x1E4EB},
    {0x1E5D0, 0x1E5ED}, {0x1E5F0, 0x1E5F0}, {0x2B739, 0x2B739}, {0x2EBF0, 0x2EE5D}, {0x31350, 0x323AF}};
constexpr CodeRange kNumbersOfUnicode16[] = {
    {0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9}, {0x11F50, 0x11F59}, {0x16130, 0x16139},
    {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9}, {0x1D2C0, 0x1D2D3}, {0x1E4F0, 0x1E4F9}, {0x1E5F1, 0x1E5FA}};
constexpr CodeRange kNumbersOfUnicode17[] = {{0x11DE0, 0x11DE9}, {0x16FF4, 0x16FF6}};
constexpr CodeRange kMarksAfterUnicode9[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},
    {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},   {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},
    {0xA82C, 0xA82C},   {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50},
    {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A},
    {0x11930, 0x11930}, {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34},
    {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45}, {0x11D97, 0x11D97},
    {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE},
    {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF}};

std::string class_ranges(std::span<const CodeRange> ranges) {
  std::string members;
  for (const CodeRange& range : ranges)
    members += fmt::format(R"(\x{{{:X}}}-\x{{{:X}}})", range.first, range.last);
  return members;
}

/// True for a character that NFC neither moves nor joins, although utf8proc would.
bool stands_alone(int32_t code) {
  if (code == 0x11A7) return true;  // utf8proc 2.8 takes this vowel for a final consonant, and drops it
  const auto* range = std::ranges::lower_bound(kMarksAfterUnicode9, code, {}, &CodeRange::last);
  return range != std::end(kMarksAfterUnicode9) && range->first <= code;
}

/// Reads the character that starts `text`. Returns its length, or a negative number if it is malformed.
ssize_t read_character(std::string_view text, int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Appends the NFC form of `codes`, which are decomposed, and clears them. utf8proc's own way of ordering
/// marks is quadratic in a run of them.
void append_composed(std::vector<int32_t>& codes, std::string& out) {
  if (codes.empty()) return;
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if(run, codes.end(), combining_class);
    const auto run_end = std::find_if_not(run, codes.end(), combining_class);
    std::stable_sort(run, run_end,
                     [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
    run = run_end;
  }
  const ssize_t count = std::ssize(codes);
  codes.push_back(0);  // room for the terminator, as utf8proc encodes in place
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  out.append(reinterpret_cast<const char*>(codes.data()), utf8proc_reencode(codes.data(), count, options));
  codes.clear();
}

}  // namespace

std::string spell_out_classes(std::string_view pattern) {
  struct Escape {
    std::string text, negation, members;
  };
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";  // PCRE2's own \s also takes U+180E
  const std::string numbers = R"(\p{N})" + class_ranges(kNumbersOfUnicode16);
  const Escape escapes[] = {{"\\s", "", spaces},
                            {"\\S", "^", spaces},
                            {"\\p{L}", "", R"(\p{L})" + class_ranges(kLettersOfUnicode16)},
                            {"\\p{N}", "", numbers},
                            {"\\d", "", numbers + class_ranges(kNumbersOfUnicode17)}};
  std::string out;
  bool in_brackets = false;
  while (!pattern.empty()) {
    const auto* escape =
        std::ranges::find_if(escapes, [&](const Escape& e) { return pattern.starts_with(e.text); });
    if (escape == std::end(escapes)) {
      in_brackets = pattern[0] == '[' || (in_brackets && pattern[0] != ']');
      out += pattern[0];
      pattern.remove_prefix(1);
    } else {
      out += in_brackets ? escape->members : fmt::format("[{}{}]", escape->negation, escape->members);
      pattern.remove_prefix(escape->text.size());
    }
  }
  return out;
}

size_t leading_space(std::string_view text) {
  int32_t code = 0;
  const ssize_t length = read_character(text, code);
  if (length <= 0) return 0;
  const utf8proc_category_t category = utf8proc_category(code);
  const bool space = (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
                     category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
  return space ? length : 0;
}

size_t trailing_space(std::string_view text) {
  for (size_t length = 1; length <= std::min<size_t>(3, text.size()); ++length) {
    if (leading_space(text.substr(text.size() - length)) == length) return length;
  }
  return 0;
}

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  std::vector<int32_t> codes;
  const auto is_ascii = [&](size_t at) { return at == text.size() || static_cast<uint8_t>(text[at]) < 0x80; };
  for (size_t at = 0; at < text.size();) {
    // An ASCII character never joins the one before it.
    if (is_ascii(at)) append_composed(codes, out);
    if (is_ascii(at) && is_ascii(at + 1)) {
      out += text[at++];
      continue;
    }
    int32_t code = 0, parts[4];  // no canonical decomposition is longer
    const ssize_t length = read_character(text.substr(at), code);
    WG_ENSURE(length > 0, "to_nfc: the text is not UTF-8");
    at += length;
    if (stands_alone(code)) {
      append_composed(codes, out);
      out += text.substr(at - length, length);
      continue;
    }
    const ssize_t count =
        utf8proc_decompose_char(code, parts, std::ssize(parts), UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts, parts + count);
  }
  append_composed(codes, out);
  return out;
}

}  // namespace wg::data
