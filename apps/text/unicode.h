// The facts about characters that tokenizing needs, as Hugging Face's tokenizers has them. Internal.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace wg::data {

/// `pattern` for PCRE2, with the members of \s, \S, \p{M}, \p{N}, \p{L} and the kinds of letters listed. \d
/// stands for what the Digits step splits off.
std::string spell_out_classes(std::string_view pattern);

/// The length in bytes of the White_Space character that starts or ends `text`; 0 if there is none.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

/// The character that starts or ends `text`, which is not empty.
inline std::string_view first_character(std::string_view text) {
  size_t size = 1;
  while (size < std::min<size_t>(text.size(), 4) && (text[size] & 0xC0) == 0x80) ++size;
  return text.substr(0, size);
}
inline std::string_view last_character(std::string_view text) {
  size_t size = 1;
  while (size < std::min<size_t>(text.size(), 4) && (text[text.size() - size] & 0xC0) == 0x80) ++size;
  return text.substr(text.size() - size);
}

void append_character(std::string& text, int32_t code);

/// The first character in title case, and the rest in lower case. `text` is valid UTF-8.
std::string capitalized(std::string_view text);

/// `text` with `by` in place of each `mark`.
std::string replaced(std::string_view text, std::string_view mark, std::string_view by);

/// Valid UTF-8 in Normalization Form C, in time O(n log n).
std::string to_nfc(std::string_view text);

}  // namespace wg::data
