// Text to token ids and back: plain bytes, or the BPE of a Hugging Face tokenizer.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wg::data {

/// The names of a folder's files, with their contents.
using TokenizerFiles = std::map<std::string, std::string>;

/// Where a text or its ids stand. SentencePiece-style BPE puts a space before a text, but only at the start.
enum class Place { start, inside };

/// U+FDD0, which no writing has. Put inside the text of an added token, it has encode_guarded() take that as
/// ordinary text. Two of it stand for the character itself.
inline constexpr std::string_view kTextGuard = "\xEF\xB7\x90";
std::string without_guards(std::string_view text);

/// A cheap handle, which several threads may use at once.
class Tokenizer {
 public:
  /// Bytes: ids 0 to 255.
  Tokenizer() = default;
  /// `path` is a folder with a tokenizer.json, which may be one of the hub's cache, such a file, or the word
  /// "bytes". Refuses by name any kind but byte-level and SentencePiece-style BPE. The settings in the files
  /// beside it are honoured or refused too.
  static Tokenizer load(const std::filesystem::path& path);
  /// The same from memory, with every file as UTF-8. Errors name them as files of `folder`.
  static Tokenizer parse(TokenizerFiles files, const std::filesystem::path& folder);
  /// A tokenizer.json and a tokenizer_config.json from which transformers gives these ids. For bytes, they
  /// are a BPE without merges.
  TokenizerFiles files() const;

  /// Where its files are. Empty for bytes.
  std::filesystem::path folder() const;
  /// Its Jinja templates by name, from where transformers would take them.
  std::map<std::string, std::string> chat_templates() const;
  /// The one called "default".
  std::optional<std::string> chat_template() const;

  bool is_bytes() const { return pipeline_ == nullptr; }
  /// One more than the largest id.
  int64_t vocab_size() const;
  /// The id that separates documents, as the folder's config files name it. Bytes have none.
  std::optional<int32_t> end_of_text() const;
  /// The id that Hugging Face puts before a text by default, as for Llama 3. encode() does not add it.
  std::optional<int32_t> begin_of_text() const;
  /// "bytes", or a checksum of what each id stands for.
  std::string fingerprint() const;
  /// "bytes", or a checksum of all that decides the ids of a document.
  std::string checksum() const;

  /// The id of the added token with exactly that text.
  std::optional<int32_t> special_token(std::string_view text) const;
  /// The ids of the added tokens, each with whether it is marked as special.
  std::map<int32_t, bool> added_tokens() const;
  /// A token as tokenizer.json spells it, which for an added token is its text. Empty if there is none.
  std::string spelling(int32_t id) const;
  /// True when encode() takes the text of a special token as ordinary text.
  bool splits_special_tokens() const;
  /// True when encode() puts a space before a text at Place::start, as for Llama 2.
  bool adds_space() const;

  /// The text's own tokens, with none added. Long texts use num_threads() threads. BPE needs valid UTF-8.
  std::vector<int32_t> encode(std::string_view text, Place place = Place::start) const;
  /// The same for a text with kTextGuard.
  std::vector<int32_t> encode_guarded(std::string_view text) const;
  /// The first offset, from `from` on, at which encoding the two sides apart gives the ids of the whole;
  /// text.size() if there is none. The second side is encoded at Place::inside.
  size_t next_cut(std::string_view text, size_t from) const;

  /// A token's bytes, which may be part of a character. Empty for an id that the tokenizer lacks.
  std::string_view token_bytes(int64_t id) const;
  /// Valid UTF-8: bytes that form no character become U+FFFD. At the start, it drops the space that encode()
  /// adds there.
  std::string decode(std::span<const int32_t> ids, Place place = Place::start) const;

 private:
  struct Pipeline;
  Tokenizer(TokenizerFiles files, const std::filesystem::path& file);

  std::shared_ptr<const Pipeline> pipeline_;
};

/// Decodes token by token, and holds back the start of a character until its end arrives.
class StreamDecoder {
 public:
  /// By default the tokens go on from a prompt, so a space at their start is kept.
  explicit StreamDecoder(Tokenizer tokenizer, Place place = Place::inside)
      : tokenizer_(std::move(tokenizer)), place_(place) {}

  /// The whole characters that this token completes.
  std::string push(int64_t id);
  /// What is still held back, as U+FFFD.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  Place place_;
  std::string pending_;
};

}  // namespace wg::data
