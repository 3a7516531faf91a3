// What both kinds of export ask of the folder that they go to. Internal: it is not part of the stable API.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace wg::nn::detail {

/// In the metadata of an export's weights.
inline constexpr const char* kExportOriginKey = "widegrad_origin";
/// Beside weights that a LoRA run needs. It counts from the moment that an AtomicFile for it is opened.
inline constexpr const char* kLoraBaseFile = "lora-base.txt";

/// The origin that these weights were exported with. None if they are absent, unreadable or not an export's.
std::optional<std::string> export_origin(const std::filesystem::path& weights);

/// Refuses a name that promises a single file, and the base of a LoRA run.
void require_export_folder(const std::filesystem::path& folder);

}  // namespace wg::nn::detail
