// What the files beside a tokenizer.json do to its ids in transformers, and files that do nothing. Internal.
#pragma once

#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/core/json.h>

namespace wg::data {

inline constexpr const char *kTokenizerJson = "tokenizer.json", *kTokenizerConfig = "tokenizer_config.json";
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
/// Older files, whose contents a tokenizer_config.json with an added_tokens_decoder has.
inline constexpr const char *kSpecialTokensMap = "special_tokens_map.json",
                            *kAddedTokensJson = "added_tokens.json";

/// An object's members, to be changed.
using JsonFields = std::map<std::string, Json>;
JsonFields fields_of(const Json& object);
/// One of `files`, which errors name as a file of `folder`. An empty object if it is not there.
Json parse_file(const TokenizerFiles& files, const std::string& name, const std::filesystem::path& folder);

std::vector<Json> added_tokens_of(const Json& root);
/// The steps of those stages of a tokenizer.json, with sequences laid out flat.
std::vector<Json> normalizer_steps(const Json& root);
std::vector<Json> pre_tokenizer_steps(const Json& root);
/// The reverse: one pre_tokenizer of these steps.
Json pre_tokenizer_of(const std::vector<Json>& steps);
inline bool is_step(const Json& step, std::string_view type) { return step.get<std::string>("type") == type; }

class TokenizerSettings {
 public:
  /// The names of the files that it reads.
  static constexpr std::array kFiles = {kTokenizerConfig, kSpecialTokensMap, kAddedTokensJson, "config.json"};

  TokenizerSettings(const TokenizerFiles& files, const std::filesystem::path& folder);

  /// `root`, a tokenizer.json, with the settings written into it. None if they change nothing. Refuses by
  /// name what it cannot honour.
  std::optional<Json> apply(const Json& root) const;
  bool splits_special_tokens() const;
  /// The text of the token that a key such as "eos_token" names, or that the tokenizer's class gives it.
  std::optional<std::string> named_token(const std::string& key) const;
  /// Warns where add_bos_token says otherwise than the post-processor, which decides.
  void check_begin(bool has_begin) const;

  /// A tokenizer_config.json under which transformers takes `root`, the file of `tokenizer`, as it is.
  Json neutral_config(const Json& root, const Tokenizer& tokenizer) const;

 private:
  /// The classes of transformers, by what they do to a tokenizer.json.
  enum class Class { generic, gpt2, qwen35, llama, gemma, other };

  std::optional<Json> setting(const std::string& key) const;
  bool apply_pattern(const Json& root, std::vector<Json>& steps) const;
  bool apply_prefix_space(std::vector<Json>& steps) const;
  void apply_llama_class(const Json& root, JsonFields& changes) const;
  void apply_added_tokens(const Json& root, JsonFields& changes) const;

  JsonFields settings_;
  Json older_added_tokens_, model_config_;
  Class class_ = Class::generic;
  bool class_is_named_ = false;
};

}  // namespace wg::data
