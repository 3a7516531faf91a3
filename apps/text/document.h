// What a record holds once it has been read, and before it is tokenized. Internal.
#pragma once

#include <string>
#include <vector>

namespace wg::data {

/// Bytes [begin, end).
struct ByteRange {
  size_t begin, end;
};

/// A record with no prompt and no answers is all text.
struct Document {
  std::string prompt, text;
  /// Only a conversation has these: the parts of `text` that are scored, in order. Its text is all that its
  /// chat format gives, so it gets no beginning or end token.
  std::vector<ByteRange> answers = {};
  bool guarded = false;  ///< Its text may have a kTextGuard.
  bool follows = false;  ///< It comes from the same record as the one before it.
};

}  // namespace wg::data
