#include <widegrad/apps/data/read_options.h>
#include <widegrad/core/json.h>

namespace wg::data {

std::map<std::string, std::string> settings_of(const ReadOptions& options) {
  std::map<std::string, std::string> settings = {
      {"format", options.format},
      {"text-field", options.text_field},
      {"prompt-field", options.prompt_field},
      {"completion-field", options.completion_field},
      {"messages-field", options.messages_field},
      {"skip-bad-records", options.skip_bad_records ? "true" : ""}};
  std::erase_if(settings, [](const auto& setting) { return setting.second.empty(); });
  return settings;
}

std::string cache_key(const ReadOptions& options) {
  return Json::array({settings_of(options), static_cast<int>(options.rules)}).dump();
}

}  // namespace wg::data
