#include <widegrad/apps/data/read_options.h>
#include <widegrad/core/json.h>

namespace wg::data {

constexpr const char* kChatDateSetting = "chat-date";
/// Raising it has every stored run tokenize its text again, and refuses those that then get other tokens.
constexpr int kReadingVersion = 2;

void require_valid(const ReadOptions& options) {
  WG_REQUIRE(options.messages_field.empty() ||
                 (options.text_field + options.prompt_field + options.completion_field).empty(),
             "--messages-field goes with no other field flag");
  WG_REQUIRE(options.text_field.empty() || (options.prompt_field + options.completion_field).empty(),
             "give either --text-field, or --prompt-field and --completion-field");
  const auto key = [](const std::string& given, const char* usual) { return given.empty() ? usual : given; };
  WG_REQUIRE(key(options.prompt_field, "prompt") != key(options.completion_field, "completion"),
             "--prompt-field and --completion-field name the same key; for a single key, give --text-field");
}

std::map<std::string, std::string> settings_of(const ReadOptions& options) {
  std::map<std::string, std::string> settings = {
      {"format", options.format},
      {"text-field", options.text_field},
      {"prompt-field", options.prompt_field},
      {"completion-field", options.completion_field},
      {"messages-field", options.messages_field},
      {"skip-bad-records", options.skip_bad_records ? "true" : ""}};
  if (options.chat) {
    settings["chat-format"] = options.chat->name();
    settings[kChatDateSetting] = options.chat->date();
  }
  if (!options.ignored_keys.empty()) settings["ignore-keys"] = Json(options.ignored_keys).dump();
  if (options.preferences != Preferences::refused)
    settings["preferences"] = options.preferences == Preferences::pairs ? "pairs" : "chosen";
  std::erase_if(settings, [](const auto& setting) { return setting.second.empty(); });
  return settings;
}

ReadOptions resumed_with(ReadOptions options, const std::map<std::string, std::string>& settings) {
  if (!options.chat || !settings.contains(kChatDateSetting)) return options;
  options.chat = std::make_shared<ChatFormat>(options.chat->on_day(settings.at(kChatDateSetting)));
  return options;
}

std::string cache_key(const ReadOptions& options) {
  return Json::array({settings_of(options), kReadingVersion, options.prefers_chats,
                      options.chat ? options.chat->identity() : Json()})
      .dump();
}

}  // namespace wg::data
