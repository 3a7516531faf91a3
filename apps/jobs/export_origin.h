// Where an export came from, and whether another may take its place. Internal.
#pragma once

#include <widegrad/apps/jobs/model_source.h>

namespace wg::train {

/// For ExportOptions::origin. It holds no path.
std::string origin_of(const ModelSource& source);

/// Refuses unless the export of origin `earlier` in `folder` can be made again from `source`'s run, or is of
/// a step that led to `source`. `origin` is origin_of(source).
void require_replaceable(const std::filesystem::path& folder, const std::string& earlier,
                         const ModelSource& source, const std::string& origin);

}  // namespace wg::train
