#include <algorithm>
#include <set>

#include <sys/stat.h>

#include <widegrad/apps/data/folders.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/core/error.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

/// The device and the inode, which all of a file's names and links share.
using FileIdentity = std::pair<dev_t, ino_t>;

FileIdentity identity_of(const DataFile& file) {
  struct stat status = {};
  WG_REQUIRE(stat(file.path.c_str(), &status) == 0, "{}: is gone; restore it and run the command again",
             file.path.string());
  return {status.st_dev, status.st_ino};
}

/// A file goes to the first source that names it. With weights it goes to the smallest, so that a file can be
/// weighed against the rest of its folder.
void drop_repeated_files(std::vector<SourceFiles>& sources, bool weighted) {
  std::vector<SourceFiles*> claimants;
  claimants.reserve(sources.size());
  for (SourceFiles& source : sources) claimants.push_back(&source);
  if (weighted) std::ranges::stable_sort(claimants, {}, [](SourceFiles* s) { return s->files.size(); });
  std::set<FileIdentity> seen;
  std::vector<std::filesystem::path> repeated;
  for (SourceFiles* source : claimants) {
    std::erase_if(source->files, [&](const DataFile& file) {
      if (seen.insert(identity_of(file)).second) return false;
      // A shell's `data.*` names both files of a Megatron pair.
      if (file.format != FileFormat::megatron) repeated.push_back(file.path);
      return true;
    });
    WG_REQUIRE(!weighted || !source->files.empty(),
               "--mix: {} names no file that the other paths do not; name it once, with one weight",
               source->name);
  }
  if (!repeated.empty()) logging::warning("{}: named more than once, and used once", name_paths(repeated));
}

/// Validation files stay where nothing else would be left to train on, which can only have been meant.
void drop_validation_files(std::vector<SourceFiles>& sources, const std::vector<DataFile>& validation,
                           bool weighted) {
  std::set<FileIdentity> held_out;
  for (const DataFile& file : validation) held_out.insert(identity_of(file));
  const auto is_held_out = [&](const DataFile& file) { return held_out.contains(identity_of(file)); };
  const auto has_no_other = [&](const SourceFiles& s) { return std::ranges::all_of(s.files, is_held_out); };
  const bool nothing_else = std::ranges::all_of(sources, has_no_other);
  std::vector<std::filesystem::path> kept, dropped;
  for (SourceFiles& source : sources) {
    const bool keeps = nothing_else || (weighted && has_no_other(source));
    for (const DataFile& file : source.files) {
      if (is_held_out(file)) (keeps ? kept : dropped).push_back(file.path);
    }
    if (!keeps) std::erase_if(source.files, is_held_out);
  }
  if (!kept.empty()) logging::warning("{}: is both training and validation data", name_paths(kept));
  if (!dropped.empty())
    logging::warning("{}: is validation data, so it is not trained on", name_paths(dropped));
}

}  // namespace

std::string name_paths(const std::vector<std::filesystem::path>& paths) {
  if (paths.empty()) return "";
  return paths[0].string() + (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
}

std::vector<SourceFiles> find_sources(const std::vector<std::filesystem::path>& paths,
                                      const std::vector<DataFile>& validation, const ReadOptions& reading,
                                      bool weighted) {
  WG_REQUIRE(!paths.empty(), "no data files were given");
  const std::vector<DataFile> none;
  std::vector<SourceFiles> sources;
  for (const std::filesystem::path& path : paths) {
    std::error_code ignored;
    const bool is_folder = std::filesystem::is_directory(path, ignored);
    sources.push_back({path.string(), find_data_files({path}, is_folder ? validation : none, reading)});
  }
  // A shell's `folder/*` names these too.
  std::vector<std::filesystem::path> companions;
  std::ranges::copy_if(paths, std::back_inserter(companions), accompanies_data);
  if (!companions.empty() && companions.size() < paths.size() && reading.format != "text") {
    logging::warning(
        "{}: named like a README or a script, and used as data; name the folder to leave such files out",
        name_paths(companions));
  }
  drop_repeated_files(sources, weighted);
  if (!validation.empty()) drop_validation_files(sources, validation, weighted);
  std::erase_if(sources, [](const SourceFiles& source) { return source.files.empty(); });
  return sources;
}

}  // namespace wg::data
