#include <algorithm>
#include <utility>

#include <widegrad/apps/text/bpe.h>
#include <widegrad/apps/text/space_marks.h>
#include <widegrad/apps/text/unicode.h>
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
  while (!spelling.empty()) {
    const int32_t code = take_character(spelling);
    if (code >= std::ssize(kByteOfCharacter) || kByteOfCharacter[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfCharacter[code]);
  }
  return bytes;
}

uint64_t pack_pair(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

uint32_t pack_character(std::string_view character) {
  uint32_t packed = 0;
  for (const char byte : character) packed = packed << 8 | static_cast<uint8_t>(byte);
  return packed;
}

}  // namespace

std::string byte_spelling(int byte) {
  std::string spelling;
  const auto code = std::ranges::find(kByteOfCharacter, byte) - kByteOfCharacter.begin();
  append_character(spelling, static_cast<int32_t>(code));
  return spelling;
}

Bpe::Bpe(const Json& model, Alphabet alphabet) : alphabet_(alphabet) {
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.get<std::string>(affix, "").empty()) model[affix].reject("is set, which is not supported");
  }
  if (model.get<double>("dropout", 0) != 0)
    model["dropout"].reject("is set, but BPE dropout is not supported");
  const bool of_bytes = alphabet == Alphabet::bytes, ignore_merges = model.get<bool>("ignore_merges", false);
  if (ignore_merges && !of_bytes)
    model["ignore_merges"].reject("is true, which only byte-level BPE supports");

  byte_ids_.fill(kNone);
  std::vector<int32_t> spelled_in_bytes;
  for (auto& [spelling, value] : model["vocab"].members()) {
    const auto id = static_cast<int32_t>(value.as_integer(0, kMaxTokenIds - 1));
    if (id >= std::ssize(tokens_)) tokens_.resize(id + 1);
    if (!tokens_[id].empty()) value.reject(fmt::format("has id {}, as another token does", id));
    if (of_bytes) {
      const std::optional<std::string> bytes = unspell(spelling);
      if (bytes && !bytes->empty()) spelled_in_bytes.push_back(id);
      if (bytes && bytes->size() == 1) byte_ids_[static_cast<uint8_t>(bytes->front())] = id;
      tokens_[id] = bytes.value_or(spelling);
    } else if (!spelling.empty()) {
      if (first_character(spelling) == spelling) character_ids_[pack_character(spelling)] = id;
      tokens_[id] = replaced(spelling, kSpaceMark, " ");
    }
    by_spelling_.emplace(std::move(spelling), id);
  }
  if (spelled_in_bytes.empty() && character_ids_.empty()) model["vocab"].reject("has no tokens");
  for (int byte = 0; byte < 256 && !of_bytes && model.get<bool>("byte_fallback", false); ++byte) {
    byte_ids_[byte] = find(fmt::format("<0x{:02X}>", byte)).value_or(kNone);
    if (byte_ids_[byte] != kNone) tokens_[byte_ids_[byte]] = std::string(1, static_cast<char>(byte));
  }
  has_every_byte_ = std::ranges::count(byte_ids_, kNone) == 0;
  if (model.has("unk_token")) unknown_ = find(model.get<std::string>("unk_token")).value_or(kNone);
  fuse_unknown_ = model.get<bool>("fuse_unk", false);
  read_merges(model["merges"]);

  whole_words_.reserve(2 * by_spelling_.size());
  std::vector<int32_t> ids;
  const auto note_if_whole = [&](std::string_view word, int32_t id, bool all_known) {
    ids.clear();
    if (!ignore_merges && all_known) merge(word, ids);
    if (ignore_merges || (ids.size() == 1 && ids[0] == id)) whole_words_.emplace(word, id);
  };
  for (const int32_t id : spelled_in_bytes) note_if_whole(tokens_[id], id, has_bytes_of(tokens_[id]));
  if (of_bytes) return;
  for (const auto& [spelling, id] : by_spelling_) {
    std::string_view rest = spelling;
    while (!rest.empty() && character_id(first_character(rest)) != kNone)
      rest.remove_prefix(first_character(rest).size());
    note_if_whole(spelling, id, rest.empty());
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
    if (alphabet_ == Alphabet::bytes) continue;
    if (left.empty() || right.empty()) entry.reject("has an empty token");
    joints_.insert(pack_pair(pack_character(last_character(left)), pack_character(first_character(right))));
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

int32_t Bpe::character_id(std::string_view character) const {
  const auto found = character_ids_.find(pack_character(character));
  return found == character_ids_.end() ? kNone : found->second;
}

bool Bpe::has_bytes_of(std::string_view character) const {
  return std::ranges::all_of(character,
                             [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)] != kNone; });
}

bool Bpe::may_join(std::string_view left, std::string_view right) const {
  // Byte fallback spells a character with tokens such as <0xE4>. An unknown one affects its neighbours.
  for (const auto& [character, edge] : {std::pair(&left, ">"), std::pair(&right, "<")}) {
    if (character_id(*character) != kNone) continue;
    if (!has_bytes_of(*character) || (character == &left && unknown_ != kNone && !has_every_byte_))
      return true;
    *character = edge;
  }
  return joints_.contains(pack_pair(pack_character(left), pack_character(right)));
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  // A word of characters may be a whole text. Its stretches that no merge joins are mostly single tokens.
  size_t begin = 0;
  if (alphabet_ == Alphabet::characters && !word.empty()) {
    std::string_view left = first_character(word);
    for (size_t at = left.size(); at < word.size(); at += left.size()) {
      const std::string_view right = first_character(word.substr(at));
      // Within a run of ASCII, a joint is too likely to be worth the look.
      if ((left.size() > 1 || right.size() > 1 || left[0] == '\n' || right[0] == '\n') &&
          !may_join(left, right)) {
        encode_whole(word.substr(begin, at - begin), ids);
        begin = at;
      }
      left = right;
    }
  }
  encode_whole(word.substr(begin), ids);
}

void Bpe::encode_whole(std::string_view word, std::vector<int32_t>& ids) const {
  const auto whole = whole_words_.find(word);
  if (whole == whole_words_.end()) return merge(word, ids);
  ids.push_back(whole->second);
}

void Bpe::list_symbols(std::string_view word, std::vector<Symbol>& symbols) const {
  const auto add = [&](int32_t id) {
    const auto at = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, at - 1, at + 1, nullptr});
  };
  // As in Hugging Face, an unknown token waits for the next known one, and bytes may overtake it.
  bool waiting = false;
  const bool of_bytes = alphabet_ == Alphabet::bytes;
  for (std::string_view unit; !word.empty(); word.remove_prefix(unit.size())) {
    unit = of_bytes ? word.substr(0, 1) : first_character(word);
    const int32_t id = of_bytes ? byte_ids_[static_cast<uint8_t>(unit[0])] : character_id(unit);
    if (id != kNone) {
      if (std::exchange(waiting, false)) add(unknown_);
      add(id);
    } else if (has_bytes_of(unit)) {
      for (const char byte : unit) add(byte_ids_[static_cast<uint8_t>(byte)]);
    } else if (unknown_ != kNone) {
      if (std::exchange(waiting, true) && !fuse_unknown_) add(unknown_);
    } else if (!warned_of_dropping_.exchange(true)) {
      logging::warning("the tokenizer has no token for {}; such {} are dropped, as Hugging Face does",
                       of_bytes ? fmt::format("byte 0x{:02X}", static_cast<uint8_t>(unit[0]))
                                : fmt::format("\"{}\"", printable(unit)),
                       of_bytes ? "bytes" : "characters");
    }
  }
  if (waiting) add(unknown_);
}

// The word is a linked list of symbols, and a heap gives the pair of lowest rank, leftmost first. An entry
// whose pair has changed since it was pushed is skipped when it comes up.
void Bpe::merge(std::string_view word, std::vector<int32_t>& ids) const {
  WG_REQUIRE(word.size() <= kMaxWordBytes, "the text has a word of {} bytes, over the limit of {}: \"{}\"",
             word.size(), kMaxWordBytes, excerpt(word, 20));
  thread_local std::vector<Symbol> symbols;
  thread_local std::vector<uint64_t> heap;  // rank, then position
  symbols.clear();
  heap.clear();
  list_symbols(word, symbols);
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
