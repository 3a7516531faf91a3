// The vocabulary and merges of a BPE model, which turn one word into ids. Internal.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <widegrad/core/json.h>

namespace wg::data {

/// Ids are below this, which bounds the tables that they index.
inline constexpr int64_t kMaxTokenIds = int64_t{1} << 22;

/// How tokenizer.json spells a byte.
std::string byte_spelling(int byte);

class Bpe {
 public:
  /// What a word is made of before any merge. Characters are SentencePiece's, with ▁ for a space.
  enum class Alphabet { bytes, characters };

  /// `model` is that object of tokenizer.json.
  Bpe(const Json& model, Alphabet alphabet);

  /// Appends the ids of a word, in time O(n log n).
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  /// For characters: false if a word gives the same ids when it is cut between these two.
  bool may_join(std::string_view left, std::string_view right) const;

  /// The id of a token as tokenizer.json spells it.
  std::optional<int32_t> find(const std::string& spelling) const;
  /// The reverse, by a search. Empty for an id that no token has.
  std::string spelling(int32_t id) const;
  /// How many tokens there are. Their ids may leave gaps.
  int64_t count() const { return std::ssize(by_spelling_); }
  /// Each id's bytes.
  const std::vector<std::string>& tokens() const { return tokens_; }

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };
  struct Symbol {
    int32_t id, previous, next;
    const Merge* with_next;
  };
  static constexpr int32_t kNone = -1;

  void read_merges(const Json& merges);
  const Merge* find_merge(int32_t left, int32_t right) const;
  int32_t character_id(std::string_view character) const;
  bool has_bytes_of(std::string_view character) const;
  void encode_whole(std::string_view word, std::vector<int32_t>& ids) const;
  void list_symbols(std::string_view word, std::vector<Symbol>& symbols) const;
  void merge(std::string_view word, std::vector<int32_t>& ids) const;

  Alphabet alphabet_;
  std::vector<std::string> tokens_;
  std::unordered_map<std::string, int32_t> by_spelling_;
  /// The words that come out as one token, which most words of most texts do. They view tokens_ or
  /// by_spelling_.
  std::unordered_map<std::string_view, int32_t> whole_words_;
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<int32_t, 256> byte_ids_;  ///< For characters, those of byte fallback.
  std::unordered_map<uint32_t, int32_t> character_ids_;
  /// For characters: the last of each merge's left token, with the first of its right one.
  std::unordered_set<uint64_t> joints_;
  int32_t unknown_ = kNone;
  bool fuse_unknown_ = false, has_every_byte_ = false;
  mutable std::atomic<bool> warned_of_dropping_ = false;
};

}  // namespace wg::data
