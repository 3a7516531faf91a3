// The flags that say how to read data, for every subcommand that takes some.
#pragma once

#include <widegrad/apps/cli/flags.h>
#include <widegrad/apps/data/read_options.h>
#include <widegrad/apps/jobs/model_source.h>

namespace wg::cli {

inline constexpr const char* kChatFormatHelp =
    "A built-in format or a JSON file (default: the one that the model's template is known to match)";

/// --format, the field flags, --chat-format and --skip-bad-records.
class DataFlags {
 public:
  void declare(Flags& flags);
  /// Settles the chat format, and fits the tokenizer and the model to it. Call it before options().
  void set_up_chat(train::ModelSource& model, train::TokenizerSource& tokenizer);
  /// The same for a command with no model: the tokenizer that `path` names, or bytes.
  data::Tokenizer load_tokenizer(const std::optional<std::filesystem::path>& path);
  bool has_chat_format() const { return !chat_format_.empty(); }
  /// Under the current rules. Refuses flags that contradict each other.
  data::ReadOptions options() const;

 private:
  data::ReadOptions options_;
  std::string chat_format_;
};

}  // namespace wg::cli
