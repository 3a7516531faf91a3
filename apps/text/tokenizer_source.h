// What --tokenizer names, and the copy of it that a run keeps.
#pragma once

#include <filesystem>

#include <widegrad/apps/text/chat_format.h>
#include <widegrad/apps/text/tokenizer.h>

namespace wg::train {

/// What a chat format needs of a tokenizer. A field that is empty changes nothing.
struct ChatSetup {
  std::vector<std::string> special_tokens;  ///< Those that are lacking get the ids after the last.
  std::string end_of_turn;                  ///< The text of a token at which generation stops.
  std::string chat_template;                ///< Jinja. It replaces the folder's.
};

/// A tokenizer, with the folder that holds its files.
struct TokenizerSource {
  data::Tokenizer tokenizer;
  std::filesystem::path folder;  ///< Empty if there is none.
  data::TokenizerFiles held;     ///< If not empty, these take the place of the folder's files.

  /// `path` is as for Tokenizer::load().
  static TokenizerSource open(const std::filesystem::path& path);

  /// False for plain bytes, whose files are made up.
  bool has_files() const { return !tokenizer.is_bytes() || !folder.empty(); }
  /// The tokenizer, template and generation files that a run and its exports get. With them, transformers
  /// gives the ids of `tokenizer` and stops at stop_ids().
  data::TokenizerFiles files() const;
  /// The ids at which generation stops: the tokenizer's end of text, and those that the folder names.
  std::vector<int32_t> stop_ids() const;
  /// A copy, made in memory, that has what `chat` asks for. Bytes become a BPE without merges.
  TokenizerSource with_chat(const ChatSetup& chat) const;
  /// A copy whose end of text is this special token, for programs that know only one token to stop at. A
  /// template that writes eos_token would change with it, and then nothing does.
  TokenizerSource ending_with(const std::string& token) const;

  /// Writes files() into RUN/tokenizer, and their checksums beside it. A file of such a name that is not as
  /// an earlier call left it is renamed to NAME.old, and any other is left alone.
  void save_in_run(const std::filesystem::path& run) const;
  /// The same, only if the run's copy is damaged or lacks a file.
  void mend_in_run(const std::filesystem::path& run) const;
};

/// What is wrong with RUN/tokenizer, going by its checksums, and what to do. Empty if nothing is known to be.
std::string tokenizer_damage(const std::filesystem::path& run);

/// Whether such a choice is a path.
bool names_chat_file(const std::string& choice);

/// `choice` is as --chat-format. If it is empty, the format is that of the tokenizer's template, or null.
///
/// `source` gets the template of any other format, and the special tokens that it lacks for that. For a
/// built-in or a JSON format, it also stops at the end of a turn.
std::shared_ptr<const data::ChatFormat> set_up_chat(TokenizerSource& source, const std::string& choice = "");

}  // namespace wg::train
