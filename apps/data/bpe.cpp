#include <algorithm>

#include <utf8proc.h>

#include <widegrad/apps/data/bpe.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

/// Merging takes about 40 bytes for each byte of a word.
constexpr size_t kMaxWordBytes = size_t{64} << 20;

/// tokenizer.json spells a printable Latin-1 byte as itself, and the others as U+0100 upward. This maps each
/// of those characters to its byte, and the rest to -1.
constexpr auto kByteOfCharacter = [] {
  std::array<int, 256 + 68> table = {};
  int next = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    table[byte] = -1;
    table[printable ? byte : next++] = byte;
  }
  return table;
}();

/// The bytes that `spelling`, which is valid UTF-8, stands for. None if it has a character of no byte.
std::optional<std::string> unspell(std::string_view spelling) {
  std::string bytes;
  for (int32_t code = 0; !spelling.empty();) {
    spelling.remove_prefix(
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(spelling.data()), std::ssize(spelling), &code));
    if (code >= std::ssize(kByteOfCharacter) || kByteOfCharacter[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfCharacter[code]);
  }
  return bytes;
}

uint64_t pack_pair(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

std::string byte_spelling(int byte) {
  uint8_t spelling[4];
  const auto code = std::ranges::find(kByteOfCharacter, byte) - kByteOfCharacter.begin();
  return {spelling, spelling + utf8proc_encode_char(static_cast<int32_t>(code), spelling)};
}

Bpe::Bpe(const Json& model) {
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.get<std::string>(affix, "").empty())
      model[affix].reject("is set, which byte-level BPE never does");
  }
  if (model.get<double>("dropout", 0) != 0)
    model["dropout"].reject("is set, but BPE dropout is not supported");

  byte_ids_.fill(kNone);
  std::vector<int32_t> spelled_in_bytes;
  for (auto& [spelling, value] : model["vocab"].members()) {
    const auto id = static_cast<int32_t>(value.as_integer(0, kMaxTokenIds - 1));
    if (id >= std::ssize(tokens_)) tokens_.resize(id + 1);
    if (!tokens_[id].empty()) value.reject(fmt::format("has id {}, as another token does", id));
    const std::optional<std::string> bytes = unspell(spelling);
    if (bytes && !bytes->empty()) spelled_in_bytes.push_back(id);
    if (bytes && bytes->size() == 1) byte_ids_[static_cast<uint8_t>(bytes->front())] = id;
    tokens_[id] = bytes.value_or(spelling);
    by_spelling_.emplace(std::move(spelling), id);
  }
  if (spelled_in_bytes.empty()) model["vocab"].reject("has no tokens");
  if (model.has("unk_token")) unknown_ = find(model.get<std::string>("unk_token")).value_or(kNone);
  fuse_unknown_ = model.get<bool>("fuse_unk", false);
  read_merges(model["merges"]);

  const bool ignore_merges = model.get<bool>("ignore_merges", false);
  const auto has_id = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)] != kNone; };
  whole_words_.reserve(2 * spelled_in_bytes.size());
  std::vector<int32_t> ids;
  for (const int32_t id : spelled_in_bytes) {
    ids.clear();
    if (!ignore_merges && std::ranges::all_of(tokens_[id], has_id)) merge(tokens_[id], ids);
    if (ignore_merges || (ids.size() == 1 && ids[0] == id)) whole_words_.emplace(tokens_[id], id);
  }
}

void Bpe::read_merges(const Json& merges) {
  const std::vector<Json> entries = merges.elements();
  merges_.reserve(2 * entries.size());
  uint32_t rank = 0;
  for (const Json& entry : entries) {
    std::string left, right;
    if (entry.is_string()) {
      const auto line = entry.as<std::string>();
      if (line.starts_with("#version")) continue;
      if (std::ranges::count(line, ' ') != 1) entry.reject("must be two tokens with one space between them");
      left = line.substr(0, line.find(' '));
      right = line.substr(left.size() + 1);
    } else {
      const std::vector<Json> pair = entry.elements();
      if (pair.size() != 2) entry.reject("must be two tokens");
      left = pair[0].as<std::string>();
      right = pair[1].as<std::string>();
    }
    const auto id = [&](const std::string& spelling) {
      const std::optional<int32_t> found = find(spelling);
      if (!found)
        entry.reject(fmt::format("needs the token \"{}\", which the vocabulary lacks", excerpt(spelling)));
      return *found;
    };
    merges_[pack_pair(id(left), id(right))] = {rank++, id(left + right)};
  }
}

std::optional<int32_t> Bpe::find(const std::string& spelling) const {
  const auto found = by_spelling_.find(spelling);
  if (found == by_spelling_.end()) return std::nullopt;
  return found->second;
}

std::string Bpe::spelling(int32_t id) const {
  const auto found =
      std::ranges::find_if(by_spelling_, [&](const auto& token) { return token.second == id; });
  return found == by_spelling_.end() ? "" : found->first;
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const auto found = merges_.find(pack_pair(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  const auto whole = whole_words_.find(word);
  if (whole == whole_words_.end()) return merge(word, ids);
  ids.push_back(whole->second);
}

// The word is a linked list of symbols, and a heap gives the pair of lowest rank, leftmost first. An entry
// whose pair has changed since it was pushed is skipped when it comes up.
void Bpe::merge(std::string_view word, std::vector<int32_t>& ids) const {
  WG_REQUIRE(word.size() <= kMaxWordBytes, "the text has a word of {} bytes, over the limit of {}: \"{}\"",
             word.size(), kMaxWordBytes, excerpt(word, 20));
  struct Symbol {
    int32_t id, previous, next;
    const Merge* with_next;
  };
  thread_local std::vector<Symbol> symbols;
  thread_local std::vector<uint64_t> heap;  // rank, then position
  symbols.clear();
  heap.clear();

  bool after_unknown = false;
  for (const char byte : word) {
    int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
    const bool unknown = id == kNone;
    if (unknown && unknown_ == kNone && !warned_of_dropping_.exchange(true)) {
      logging::warning(
          "the tokenizer has no token for byte 0x{:02X}; such bytes are dropped, as Hugging Face does",
          static_cast<uint8_t>(byte));
    }
    if (unknown && !(fuse_unknown_ && after_unknown)) id = unknown_;
    after_unknown = unknown;
    const auto at = static_cast<int32_t>(symbols.size());
    if (id != kNone) symbols.push_back({id, at - 1, at + 1, nullptr});
  }
  const auto end = static_cast<int32_t>(symbols.size());

  const auto look_up_pair = [&](int32_t at) {
    Symbol& symbol = symbols[at];
    symbol.with_next = symbol.next == end ? nullptr : find_merge(symbol.id, symbols[symbol.next].id);
    if (!symbol.with_next) return;
    heap.push_back(pack_pair(symbol.with_next->rank, at));
    std::push_heap(heap.begin(), heap.end(), std::greater());
  };
  for (int32_t at = 0; at < end; ++at) look_up_pair(at);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), std::greater());
    const uint64_t top = heap.back();
    heap.pop_back();
    const auto at = static_cast<int32_t>(top);
    Symbol& symbol = symbols[at];
    if (!symbol.with_next || symbol.with_next->rank != top >> 32) continue;
    Symbol& absorbed = symbols[symbol.next];
    absorbed.with_next = nullptr;
    symbol.id = symbol.with_next->id;
    symbol.next = absorbed.next;
    if (symbol.next != end) symbols[symbol.next].previous = at;
    look_up_pair(at);
    if (symbol.previous >= 0) look_up_pair(symbol.previous);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace wg::data
