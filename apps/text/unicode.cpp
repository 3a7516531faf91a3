#include <algorithm>
#include <span>
#include <vector>

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/uniset.h>
#include <unicode/utf8.h>

#include <widegrad/apps/text/unicode.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

struct CodeRange {
  int32_t first, last;
};

// Hugging Face's tokenizers 0.23 takes its patterns' classes from Unicode 16 and its Digits step from Unicode
// 17, while PCRE2 10.42 knows Unicode 14. These tables make up the differences, and
// tests/peers/test_tokenizers.py compares every character.
constexpr CodeRange kCapitalsOfUnicode16[] = {
    {0x1C89, 0x1C89}, {0xA7CB, 0xA7CC}, {0xA7DA, 0xA7DA}, {0xA7DC, 0xA7DC}, {0x10D50, 0x10D65}};
constexpr CodeRange kSmallLettersOfUnicode16[] = {
    {0x1C8A, 0x1C8A}, {0xA7CD, 0xA7CD}, {0xA7DB, 0xA7DB}, {0x10D70, 0x10D85}, {0x1DF25, 0x1DF2A}};
constexpr CodeRange kModifiersOfUnicode16[] = {{0x10D4E, 0x10D4E}, {0x10D6F, 0x10D6F}, {0x16D40, 0x16D42},
                                               {0x16D6B, 0x16D6C}, {0x1E030, 0x1E06D}, {0x1E4EB, 0x1E4EB}};
constexpr CodeRange kOtherLettersOfUnicode16[] = {
    {0x105C0, 0x105F3}, {0x10D4A, 0x10D4D}, {0x10D4F, 0x10D4F}, {0x10EC2, 0x10EC4}, {0x1123F, 0x11240},
    {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E}, {0x11390, 0x113B5}, {0x113B7, 0x113B7},
    {0x113D1, 0x113D1}, {0x113D3, 0x113D3}, {0x11BC0, 0x11BE0}, {0x11F02, 0x11F02}, {0x11F04, 0x11F10},
    {0x11F12, 0x11F33}, {0x1342F, 0x1342F}, {0x13441, 0x13446}, {0x13460, 0x143FA}, {0x16100, 0x1611D},
    {0x16D43, 0x16D6A}, {0x18CFF, 0x18CFF}, {0x1B132, 0x1B132}, {0x1B155, 0x1B155}, {0x1E4D0, 0x1E4EA},
    {0x1E5D0, 0x1E5ED}, {0x1E5F0, 0x1E5F0}, {0x2B739, 0x2B739}, {0x2EBF0, 0x2EE5D}, {0x31350, 0x323AF}};
constexpr CodeRange kMarksOfUnicode16[] = {
    {0x897, 0x897},     {0xCF3, 0xCF3},     {0xECE, 0xECE},     {0x10D69, 0x10D6D}, {0x10EFC, 0x10EFF},
    {0x11241, 0x11241}, {0x113B8, 0x113C0}, {0x113C2, 0x113C2}, {0x113C5, 0x113C5}, {0x113C7, 0x113CA},
    {0x113CC, 0x113D0}, {0x113D2, 0x113D2}, {0x113E1, 0x113E2}, {0x11F00, 0x11F01}, {0x11F03, 0x11F03},
    {0x11F34, 0x11F3A}, {0x11F3E, 0x11F42}, {0x11F5A, 0x11F5A}, {0x13440, 0x13440}, {0x13447, 0x13455},
    {0x1611E, 0x1612F}, {0x1E08F, 0x1E08F}, {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF}};
constexpr CodeRange kNumbersOfUnicode16[] = {
    {0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9}, {0x11F50, 0x11F59}, {0x16130, 0x16139},
    {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9}, {0x1D2C0, 0x1D2D3}, {0x1E4F0, 0x1E4F9}, {0x1E5F1, 0x1E5FA}};
constexpr CodeRange kNumbersOfUnicode17[] = {{0x11DE0, 0x11DE9}, {0x16FF4, 0x16FF6}};

std::string class_ranges(std::span<const CodeRange> ranges) {
  std::string members;
  for (const CodeRange& range : ranges)
    members += fmt::format(R"(\x{{{:X}}}-\x{{{:X}}})", range.first, range.last);
  return members;
}

/// ICU's normalizer for the characters of Unicode 9, which is what Hugging Face's knows. It leaves others
/// alone.
class Normalizer {
 public:
  Normalizer() {
    UErrorCode status = U_ZERO_ERROR;
    known_.applyPropertyAlias(u"Age", u"9.0", status).freeze();
    nfd_ = icu::Normalizer2::getNFDInstance(status);
    nfc_ = icu::Normalizer2::getNFCInstance(status);
    WG_ENSURE(U_SUCCESS(status), "ICU has no data for normalizing text: {}", u_errorName(status));
  }

  std::string to_nfc(std::string_view text) const {
    const std::string ordered = with_marks_in_order(text);
    WG_REQUIRE(ordered.size() <= INT32_MAX, "the text has 2 GiB with no break between words, the limit");
    std::string out;
    icu::StringByteSink<std::string> sink(&out, static_cast<int32_t>(ordered.size()));
    UErrorCode status = U_ZERO_ERROR;
    icu::FilteredNormalizer2(*nfc_, known_).normalizeUTF8(0, ordered, sink, nullptr, status);
    WG_ENSURE(U_SUCCESS(status), "ICU cannot normalize the text: {}", u_errorName(status));
    return out;
  }

 private:
  /// ICU's own way of ordering combining marks is quadratic in a run of them.
  std::string with_marks_in_order(std::string_view text) const {
    std::string out;
    std::vector<int32_t> marks;
    const auto end_run = [&] {
      std::ranges::stable_sort(marks, {}, u_getCombiningClass);
      for (const int32_t mark : marks) append_character(out, mark);
      marks.clear();
    };
    while (!text.empty()) {
      if (marks.empty()) {
        // No character before U+0300 is a mark, and only those from there on have a byte as high as this.
        const size_t plain =
            std::ranges::find_if(text, [](uint8_t byte) { return byte >= 0xCC; }) - text.begin();
        out += text.substr(0, plain);
        text.remove_prefix(plain);
        if (text.empty()) break;
      }
      const int32_t code = take_character(text);
      if (nfd_->hasBoundaryBefore(code) || !known_.contains(code)) {
        if (!marks.empty()) end_run();
        append_character(out, code);
      } else if (icu::UnicodeString parts; nfd_->getDecomposition(code, parts)) {
        for (int32_t at = 0; at < parts.length(); at = parts.moveIndex32(at, 1))
          marks.push_back(parts.char32At(at));
      } else {
        marks.push_back(code);
      }
    }
    end_run();
    return out;
  }

  icu::UnicodeSet known_;
  const icu::Normalizer2 *nfd_, *nfc_;
};

}  // namespace

std::string spell_out_classes(std::string_view pattern) {
  struct Escape {
    std::string text, negation, members;
  };
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";  // PCRE2's own \s also takes U+180E
  const std::string numbers = R"(\p{N})" + class_ranges(kNumbersOfUnicode16);
  const std::string capitals = class_ranges(kCapitalsOfUnicode16),
                    small = class_ranges(kSmallLettersOfUnicode16),
                    modifiers = class_ranges(kModifiersOfUnicode16),
                    others = class_ranges(kOtherLettersOfUnicode16);
  const Escape escapes[] = {{"\\s", "", spaces},
                            {"\\S", "^", spaces},
                            {"\\p{L}", "", R"(\p{L})" + capitals + small + modifiers + others},
                            {"\\p{Lu}", "", R"(\p{Lu})" + capitals},
                            {"\\p{Ll}", "", R"(\p{Ll})" + small},
                            {"\\p{Lm}", "", R"(\p{Lm})" + modifiers},
                            {"\\p{Lo}", "", R"(\p{Lo})" + others},
                            {"\\p{M}", "", R"(\p{M})" + class_ranges(kMarksOfUnicode16)},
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
  std::string_view rest = text;
  return !text.empty() && u_isUWhiteSpace(take_character(rest)) ? text.size() - rest.size() : 0;
}

size_t trailing_space(std::string_view text) {
  for (size_t length = 1; length <= std::min<size_t>(3, text.size()); ++length) {
    if (leading_space(text.substr(text.size() - length)) == length) return length;
  }
  return 0;
}

void append_character(std::string& text, int32_t code) {
  char bytes[U8_MAX_LENGTH];
  int size = 0;
  U8_APPEND_UNSAFE(bytes, size, code);
  text.append(bytes, size);
}

std::string capitalized(std::string_view text) {
  std::string result;
  while (!text.empty())
    append_character(result, (result.empty() ? u_totitle : u_tolower)(take_character(text)));
  return result;
}

std::string replaced(std::string_view text, std::string_view mark, std::string_view by) {
  std::string result;
  for (size_t at = 0; (at = text.find(mark)) != text.npos; text.remove_prefix(at + mark.size()))
    result.append(text.substr(0, at)).append(by);
  return result.append(text);
}

std::string to_nfc(std::string_view text) {
  static const Normalizer kNormalizer;
  return kNormalizer.to_nfc(text);
}

}  // namespace wg::data
