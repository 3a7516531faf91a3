// How a SentencePiece-style tokenizer.json turns spaces into ▁, and where it puts one more. Internal.
#pragma once

#include <functional>

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/core/json.h>

namespace wg::data {

inline constexpr std::string_view kSpaceMark = "▁";

/// `text` with the mark for each space.
std::string mark_spaces(std::string_view text);

class SpaceMarks {
 public:
  /// True if `root`, a tokenizer.json, marks spaces in its normalizer or its pre_tokenizer.
  static bool are_used(const Json& root);
  /// Takes the normalizers Prepend and Replace, and a Metaspace step. Refuses others by name.
  explicit SpaceMarks(const Json& root);

  /// The normalizer, on a piece between added tokens. One that `continues` began before a cut.
  std::string normalize(std::string_view piece, bool continues) const;
  /// The pre-tokenizer, on a normalized piece. `place` is none for one that follows an added token.
  void split(std::string_view piece, std::optional<Place> place,
             const std::function<void(std::string_view)>& emit) const;

  /// True if a text gets a mark at its start, which decoding takes away.
  bool marks_start() const { return prepends_ || scheme_ != Scheme::never; }

 private:
  enum class Scheme { never, first, always };
  void read_metaspace(const Json& step);

  bool prepends_ = false, replaces_ = false, splits_ = false;
  Scheme scheme_ = Scheme::never;
};

}  // namespace wg::data
