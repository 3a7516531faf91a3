#include <algorithm>

#include <widegrad/apps/data/record_tokens.h>
#include <widegrad/apps/text/added_tokens.h>

namespace wg::data {
namespace {

/// What some tokens spell. It differs from their text where the tokenizer normalizes, adds or drops anything.
struct Spelling {
  std::string bytes;
  std::vector<size_t> starts = {0};  ///< Of each token, and then the size.

  Spelling(const Tokenizer& tokenizer, std::span<const int32_t> ids) {
    for (const int32_t id : ids) {
      const std::string_view token = tokenizer.token_bytes(id);
      bytes += token.empty() ? "?" : token;
      starts.push_back(bytes.size());
    }
  }
};

/// Finds rising offsets of a text in the spelling of its tokens, for any tokenizer.
///
/// An offset lies where the spelling of the text before it ends, or first departs from that of the whole. To
/// take linear time, it spells only from a little before the previous offset. What a tokenizer does at the
/// start of a text is then the same for both offsets, and cancels.
class SpelledOffsets {
 public:
  SpelledOffsets(const Tokenizer& tokenizer, std::string_view text, bool guarded, std::string_view spelled)
      : tokenizer_(tokenizer),
        text_(text),
        spelled_(spelled),
        guarded_(guarded),
        verbatim_(spelled.ends_with(text)) {}

  size_t find(size_t offset) {
    if (offset == 0) return 0;
    if (verbatim_ || offset >= text_.size()) return spelled_.size() - text_.substr(offset).size();
    const size_t from = start_before(previous_);
    const std::string part = spell(from, offset);
    const int64_t shift = from == 0 ? 0 : length_ - std::ssize(spell(from, previous_));
    previous_ = offset;
    length_ = shift + std::ssize(part);
    found_ = std::clamp<int64_t>(shift, found_, std::ssize(spelled_));
    while (found_ < std::min(length_, std::ssize(spelled_)) && spelled_[found_] == part[found_ - shift])
      ++found_;
    return found_;
  }

 private:
  /// Far enough that no added token, nor the white space that one swallows, reaches `offset`.
  size_t start_before(size_t offset) const {
    size_t from = offset - std::min(offset, 2 * kMaxAddedTokenBytes);
    while (from > 0 && ((text_[from] & 0xC0) == 0x80 || static_cast<uint8_t>(text_[from]) <= ' ')) --from;
    return from;
  }

  std::string spell(size_t from, size_t to) const {
    const std::string_view part = text_.substr(from, to - from);
    return Spelling(tokenizer_, guarded_ ? tokenizer_.encode_guarded(part) : tokenizer_.encode(part)).bytes;
  }

  const Tokenizer& tokenizer_;
  std::string_view text_, spelled_;
  bool guarded_, verbatim_;
  size_t previous_ = 0;
  int64_t length_ = 0, found_ = 0;  // for that offset: of the spelling before it, and the result
};

/// The tokens of `text` that overlap none of the `scored` bytes.
std::vector<TokenRange> unscored_tokens(const Tokenizer& tokenizer, std::string_view text, bool guarded,
                                        std::span<const int32_t> ids, std::span<const ByteRange> scored) {
  const Spelling spelling(tokenizer, ids);
  const std::vector<size_t>& starts = spelling.starts;
  SpelledOffsets offsets(tokenizer, text, guarded, spelling.bytes);
  std::vector<TokenRange> unscored;
  int64_t done = 0;
  for (const ByteRange range : scored) {
    if (range.begin == range.end) continue;
    const int64_t first = std::ranges::upper_bound(starts, offsets.find(range.begin)) - starts.begin() - 1;
    if (done < first) unscored.push_back({done, first});
    done = std::ranges::lower_bound(starts, offsets.find(range.end)) - starts.begin();
  }
  if (done < std::ssize(ids)) unscored.push_back({done, std::ssize(ids)});
  return unscored;
}

}  // namespace

RecordTokens tokenize_record(const Document& record, const Tokenizer& tokenizer, bool marked) {
  const std::string joined = record.prompt.empty() ? "" : record.prompt + record.text;
  const std::string_view text = record.prompt.empty() ? record.text : joined;
  RecordTokens tokens = {record.guarded ? tokenizer.encode_guarded(text) : tokenizer.encode(text)};
  auto& [ids, prompts] = tokens;
  if (!record.answers.empty()) {
    prompts = unscored_tokens(tokenizer, text, record.guarded, ids, record.answers);
    return tokens;
  }
  if (!record.prompt.empty())
    prompts = unscored_tokens(tokenizer, text, record.guarded, ids, {{{record.prompt.size(), text.size()}}});
  if (!marked) return tokens;

  const std::optional<int32_t> begin = tokenizer.begin_of_text(), end = tokenizer.end_of_text();
  if (end && (ids.empty() || ids.back() != *end)) ids.push_back(*end);
  if (begin && (ids.empty() || ids.front() != *begin)) {
    ids.insert(ids.begin(), *begin);
    if (!record.prompt.empty()) prompts = {{0, prompts.empty() ? 1 : prompts[0].end + 1}};
  }
  return tokens;
}

}  // namespace wg::data
