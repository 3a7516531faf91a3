#include <algorithm>

#include <widegrad/apps/text/added_tokens.h>
#include <widegrad/apps/text/unicode.h>

namespace wg::data {

void AddedTokens::add(AddedToken token) {
  uint64_t node = 0;
  for (const char byte : token.content) {
    const auto [child, is_new] =
        children_.emplace(node * 256 + static_cast<uint8_t>(byte), token_of_node_.size());
    if (is_new) token_of_node_.push_back(-1);
    node = child->second;
  }
  token_of_node_[node] = static_cast<int32_t>(tokens_.size());
  starts_token_[static_cast<uint8_t>(token.content[0])] = true;
  longest_ = std::max(longest_, token.content.size());
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokens::longest_prefix(std::string_view text) const {
  if (text.empty() || !starts_token_[static_cast<uint8_t>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  uint64_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find(node * 256 + static_cast<uint8_t>(byte));
    if (child == children_.end()) break;
    node = child->second;
    if (token_of_node_[node] >= 0) longest = &tokens_[token_of_node_[node]];
  }
  return longest;
}

void AddedTokens::split(std::string_view text, std::vector<int32_t>& ids,
                        const std::function<void(std::string_view)>& plain) const {
  size_t done = 0;
  for (size_t at = 0; !empty() && at < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(at));
    if (!token || token->stays_text) {
      at += token ? token->content.size() : 1;
      continue;
    }
    std::string_view before = text.substr(done, std::max(at, done) - done);
    while (token->strips_left && trailing_space(before) > 0) before.remove_suffix(trailing_space(before));
    if (!before.empty()) plain(before);
    ids.push_back(token->id);
    // As in Hugging Face, the search goes on inside any white space that the token swallows.
    at += token->content.size();
    done = token->strips_right ? std::max(at, done) : at;
    while (token->strips_right && leading_space(text.substr(done)) > 0)
      done += leading_space(text.substr(done));
  }
  if (done < text.size()) plain(text.substr(done));
}

bool AddedTokens::touch(std::string_view text, size_t at) const {
  for (size_t start = at - std::min(at, longest_); start <= at; ++start) {
    const AddedToken* token = longest_prefix(text.substr(start));
    if (token && start + token->content.size() >= at) return true;
  }
  return false;
}

}  // namespace wg::data
