// Keeps the text of a message from becoming the marks of its chat format, such as <|im_end|>. Internal.
#pragma once

#include <set>

#include <widegrad/apps/text/added_tokens.h>
#include <widegrad/apps/text/conversation.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::data {

/// The marks are a tokenizer's special tokens, and the added tokens that the format puts around a turn. Those
/// for reasoning are none, since a message may spell them, and nor in an answer are those around a call.
class Marks {
 public:
  /// `frame` is some text of the format's own.
  Marks(const Tokenizer& tokenizer, std::string_view frame);

  /// With kTextGuard in each mark that its texts spell.
  Conversation guarded(Conversation conversation) const;

 private:
  std::string guarded(std::string_view text, bool in_answer) const;
  /// None if nothing in it changes.
  std::optional<Json> guarded(const Json& value) const;
  void guard(Json::Members& members) const;

  AddedTokens marks_;
  std::set<int32_t> around_calls_;
};

}  // namespace wg::data
