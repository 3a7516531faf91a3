// Which files of a folder are its data. Internal.
#pragma once

#include <set>

#include <widegrad/apps/data/data_files.h>

namespace wg::data {

/// Whether the name is that of a README, a script or the like.
bool accompanies_data(const std::filesystem::path& path);

/// Files whose resolved paths are in `taken` are left out. Warns of any others that are.
std::vector<DataFile> folder_files(const std::filesystem::path& folder,
                                   const std::set<std::filesystem::path>& taken, const ReadOptions& options,
                                   Split split);

}  // namespace wg::data
