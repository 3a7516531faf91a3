// Shares the files out among a run's sources, so that none is in two of them. Internal.
#pragma once

#include <widegrad/apps/data/data_files.h>

namespace wg::data {

struct SourceFiles {
  std::string name;
  std::vector<DataFile> files;
};

/// One source for each path, without the files of `validation` or of another source. Where the sources are
/// `weighted`, each has at least one file.
std::vector<SourceFiles> find_sources(const std::vector<std::filesystem::path>& paths,
                                      const std::vector<DataFile>& validation, const ReadOptions& reading,
                                      bool weighted);

/// Such as "a.txt and 2 more".
std::string name_paths(const std::vector<std::filesystem::path>& paths);

}  // namespace wg::data
