#include <cstdlib>
#include <regex>

#include <widegrad/apps/jobs/hub_cache.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/core/file.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

/// The first of these variables that is set decides, as in huggingface_hub.
fs::path hub_cache_folder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {{"HF_HUB_CACHE", ""},
                                                             {"HUGGINGFACE_HUB_CACHE", ""},
                                                             {"HF_HOME", "hub"},
                                                             {"XDG_CACHE_HOME", "huggingface/hub"},
                                                             {"HOME", ".cache/huggingface/hub"}};
  const char* const home = std::getenv("HOME");
  for (const auto& [variable, below] : kPlaces) {
    const char* const value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    const std::string_view place = value;
    return (place.starts_with("~/") && home != nullptr ? fs::path(home) / place.substr(2) : place) / below;
  }
  return {};
}

}  // namespace

fs::path find_in_hub_cache(const fs::path& name) {
  static const std::regex kHubName(R"(\w[\w.-]*/\w[\w.-]*)");
  const std::string text = name.string();
  if (text.size() > 200 || !std::regex_match(text, kHubName) || path_exists(name)) return name;
  const fs::path cache = hub_cache_folder(), folder = cache / ("models--" + data::replaced(text, "/", "--"));
  if (path_exists(folder / "refs" / "main")) return nn::resolve_hf_folder(folder);
  // Most likely it is a slip in the name of a folder.
  if (path_exists(name.parent_path()) && !path_exists(folder)) return name;
  refuse(
      "{0}: there is no such folder, and no such model in the Hugging Face cache, {1}; if it is on the hub, "
      "get it with: hf download {0}",
      text, cache.string());
}

std::optional<std::string> hub_name(const fs::path& folder) {
  std::error_code ignored;
  const fs::path snapshots = fs::weakly_canonical(folder, ignored).parent_path();
  const std::string cached = snapshots.parent_path().filename();
  if (snapshots.filename() != "snapshots" || !cached.starts_with("models--")) return {};
  std::string name = cached.substr(std::string_view("models--").size());
  if (const size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  return name;
}

}  // namespace wg::train
