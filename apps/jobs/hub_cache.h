// Models that Hugging Face's clients have downloaded. Widegrad itself downloads nothing. Internal.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace wg::train {

/// For ORG/NAME where there is no such path: the snapshot of its main branch. Any other path is returned as
/// it is. Refuses a name that is not in the cache, with the command that fetches it.
std::filesystem::path find_in_hub_cache(const std::filesystem::path& name);

/// ORG/NAME, for a snapshot in the hub's cache.
std::optional<std::string> hub_name(const std::filesystem::path& folder);

}  // namespace wg::train
