// From a record to the tokens that inference will see, and which of them are scored. Internal.
#pragma once

#include <algorithm>

#include <widegrad/apps/text/document.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::data {

/// Tokens [begin, end).
struct TokenRange {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  /// The part that lies in `other`, which may be empty.
  TokenRange within(TokenRange other) const {
    return {std::clamp(begin, other.begin, other.end), std::clamp(end, other.begin, other.end)};
  }
};

struct RecordTokens {
  std::vector<int32_t> ids;
  std::vector<TokenRange> prompts;  ///< The tokens that are not scored, in order. None is empty.
};

/// The record as one text, in which a token is scored if any of it lies in the completion or in an answer.
/// If it is `marked` and is no conversation, it has the tokenizer's beginning and end tokens, once each.
RecordTokens tokenize_record(const Document& record, const Tokenizer& tokenizer, bool marked);

}  // namespace wg::data
