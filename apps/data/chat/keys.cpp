#include <algorithm>

#include <widegrad/apps/data/chat/keys.h>
#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

constexpr std::string_view kLossWords[] = {"loss",      "mask",     "masked",    "train",     "trained",
                                           "trainable", "training", "weight",    "learn",     "learnable",
                                           "ignore",    "skip",     "supervise", "supervised"};
// These are in lower case, without their separators.
/// False or 0 under one of these says not to learn.
constexpr std::string_view kLearnedKeys[] = {"weight",      "lossweight",   "loss",     "lossmask",
                                             "train",       "trainable",    "training", "learn",
                                             "computeloss", "calculateloss"};
constexpr std::string_view kUnlearnedKey = "masked";
constexpr std::string_view kPromptKeys[] = {
    "system",      "systemprompt", "systemmessage", "systeminstruction", "systeminstructions", "sysprompt",
    "instruction", "instructions", "input",         "context",           "contexts",           "history",
    "preamble"};

/// "loss_mask", "Loss mask" and "lossMask" all have the words "loss" and "mask".
std::vector<std::string> words_of_key(std::string_view key) {
  std::vector<std::string> words(1);
  for (size_t i = 0; i < key.size(); ++i) {
    const auto c = static_cast<uint8_t>(key[i]);
    const bool separates = c < 0x80 && std::isalnum(c) == 0;
    if (separates || (i > 0 && std::isupper(c) != 0 && std::islower(static_cast<uint8_t>(key[i - 1])) != 0))
      words.emplace_back();
    if (!separates) words.back() += static_cast<char>(std::tolower(c));
  }
  return words;
}

std::string squeezed(std::string_view key) {
  std::string joined;
  for (const std::string& word : words_of_key(key)) joined += word;
  return joined;
}

/// True, false, 1 or 0, which a cell has as text.
std::optional<bool> truth_of(const Json& value) {
  const std::string text = value.is_string() ? squeezed(value.as<std::string>()) : value.dump();
  const std::string number = value.is_string() ? std::string(trimmed(value.as<std::string>())) : text;
  if (text == "true" || number == "1" || number == "1.0") return true;
  if (text == "false" || number == "0" || number == "0.0") return false;
  return std::nullopt;
}

/// None unless the key is known and its value is a truth.
std::optional<bool> verdict_of(std::string_view key, const Json& value) {
  const std::string name = squeezed(key);
  const std::optional<bool> truth = truth_of(value);
  if (truth && name == kUnlearnedKey) return !*truth;
  return std::ranges::count(kLearnedKeys, name) > 0 ? truth : std::nullopt;
}

}  // namespace

bool is_loss_key(std::string_view key) {
  const std::vector<std::string> words = words_of_key(key);
  // Such as "train_id".
  constexpr std::string_view kNames[] = {"id",    "idx", "index", "name",   "source",
                                         "split", "set", "date",  "version"};
  return words[0] != "attention" && std::ranges::count(kNames, words.back()) == 0 &&
         std::ranges::find_first_of(words, kLossWords) != words.end();
}

bool is_prompt_key(std::string_view key) { return std::ranges::count(kPromptKeys, squeezed(key)) > 0; }

bool is_ignored(std::string_view key, const ReadOptions& options) {
  return std::ranges::any_of(options.ignored_keys,
                             [&](std::string_view name) { return same_key(key, name); });
}

bool holds_nothing(const Json& value) {
  if (value.is_array()) return value.elements().empty();
  if (value.is_object())
    return std::ranges::all_of(value.members(),
                               [](const auto& member) { return holds_nothing(member.second); });
  if (!value.is_string()) return value.is_null();
  const auto text = value.as<std::string>();
  return text.empty() || text == "[]" || text == "{}";
}

std::optional<bool> is_learned(const Json::Members& members, const ReadOptions& options) {
  std::optional<bool> learned;
  std::string_view first;
  for (const auto& [key, value] : members) {
    if (!options.needs_answers || !is_loss_key(key) || is_ignored(key, options) || holds_nothing(value))
      continue;
    const std::optional<bool> verdict = verdict_of(key, value);
    WG_REQUIRE(
        verdict,
        R"(has "{}": {}, which may say what to learn, but is not understood. Mark an answer with "loss": )"
        "false or true{}",
        excerpt(key), excerpt(value.dump(), 40), advise_ignoring(key));
    WG_REQUIRE(learned.value_or(*verdict) == *verdict,
               R"(has "{}" and "{}", which disagree on what to learn)", excerpt(first), excerpt(key));
    learned = verdict;
    first = key;
  }
  return learned;
}

bool is_learned(const std::vector<Field>& fields, const ReadOptions& options, bool is_plain_text) {
  Json::Members members;
  for (const Field& field : fields) {
    if (field.kind == Field::Kind::null || !is_loss_key(field.key) || is_named_by_flag(field.key, options))
      continue;
    const Json value =
        field.kind == Field::Kind::text ? Json(field.value) : Json::parse(field.json, excerpt(field.key));
    if (!is_plain_text || verdict_of(field.key, value) ||
        (value.is_array() && squeezed(field.key).ends_with("mask")))
      members.emplace_back(field.key, value);
  }
  return is_learned(members, options).value_or(true);
}

std::string advise_ignoring(std::string_view key) {
  return fmt::format("; --ignore-keys {} leaves the key out", as_argument(key));
}

}  // namespace wg::data
