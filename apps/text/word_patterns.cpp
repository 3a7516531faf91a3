#include <initializer_list>

#include <fmt/format.h>

#include <widegrad/apps/text/word_patterns.h>

namespace wg::data {

// Since GPT-4's, the patterns have had the same alternatives in the same order, each in a few forms. Any
// choice of those forms will do. WordSplitter::can_cut has to hold for each.
std::optional<size_t> first_unknown_part(std::string_view pattern) {
  if (pattern == kGpt2Words) return std::nullopt;
  size_t at = 0;
  const auto take = [&](std::initializer_list<std::string_view> forms) {
    for (const std::string_view form : forms) {
      if (!pattern.substr(at).starts_with(form)) continue;
      at += form.size();
      return true;
    }
    return false;
  };
  const auto words_by_case = [](std::string_view ending) {
    return fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}|", R"([^\r\n\p{L}\p{N}]?)",
                       R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", ending);
  };

  take({"(?i:'s|'t|'re|'ve|'m|'ll|'d)|", "'(?i:[sdmt]|ll|ve|re)|"});
  const bool words_have_marks = take({R"([^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|)", words_by_case(""),
                                      words_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?")});
  if (!words_have_marks && !take({R"([^\r\n\p{L}\p{N}]?\p{L}+|)"})) return at;
  if (!take({R"(\p{N}|)", R"(\p{N}{1,2}|)", R"(\p{N}{1,3}|)", R"(\p{N}+|)"})) return at;
  // Combining marks have to be matched with the letters or with the signs.
  if (!take({R"( ?[^\s\p{L}\p{N}]+)"}) && !(words_have_marks && take({R"( ?[^\s\p{L}\p{M}\p{N}]+)"})))
    return at;
  if (!take({R"([\r\n]*|)", R"([\r\n/]*|)"})) return at;
  if (!take({R"(\s*[\r\n]+|)", R"(\s*[\r\n]|)"})) return at;
  if (!take({R"(\s+(?!\S)|\s+)", R"(\s+(?!\S)|\s)"}) || at < pattern.size()) return at;
  return std::nullopt;
}

}  // namespace wg::data
