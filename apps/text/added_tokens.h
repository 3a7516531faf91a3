// Tokens such as <|endoftext|>, which are taken out of a text before it is split into words. Internal.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace wg::data {

inline constexpr size_t kMaxAddedTokenBytes = 256;

struct AddedToken {
  std::string content;
  int32_t id;
  bool strips_left, strips_right;  ///< Whether it swallows the white space on that side.
  bool stays_text = false;         ///< It is found like the others, and then left in the text.
};

class AddedTokens {
 public:
  void add(AddedToken token);
  bool empty() const { return tokens_.empty(); }

  /// Takes the leftmost, longest matches: appends their ids, and passes the text around them to `plain`.
  void split(std::string_view text, std::vector<int32_t>& ids,
             const std::function<void(std::string_view)>& plain) const;
  /// True when a token's content starts at, ends at or spans offset `at`.
  bool touch(std::string_view text, size_t at) const;
  /// The longest token that `text` starts with, or null.
  const AddedToken* longest_prefix(std::string_view text) const;

 private:
  std::vector<AddedToken> tokens_;
  size_t longest_ = 0;
  // A trie, whose root is node 0.
  std::unordered_map<uint64_t, uint32_t> children_;  // by node * 256 + byte
  std::vector<int32_t> token_of_node_ = {-1};
  std::array<bool, 256> starts_token_ = {};
};

}  // namespace wg::data
