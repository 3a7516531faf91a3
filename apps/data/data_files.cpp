#include <algorithm>
#include <optional>
#include <set>

#include <widegrad/apps/data/data_files.h>
#include <widegrad/apps/data/token_files.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

namespace fs = std::filesystem;

constexpr int kBareFilesChecked = 100;

std::string lower_extension(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

fs::path resolved(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(path, ignored);
}

/// None for a binary file of no known format.
std::optional<DataFile> classify_file(const fs::path& path) {
  InputFile file(path);
  const std::string start = file.read(4096), extension = lower_extension(path);
  const auto as = [&](FileFormat format) { return DataFile{path, format, file.size()}; };
  if (extension == ".bin" && path_exists(megatron_index_of(path))) return as(FileFormat::megatron);
  if (has_llmc_magic(as_bytes(start))) return as(FileFormat::llmc);
  if (extension == ".bin") return as(FileFormat::raw_uint16);
  require_unpacked(start, path.string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json")
    return as(FileFormat::json_lines);
  if (extension == ".txt" || start.find('\0') == start.npos || byte_order_mark(start))
    return as(FileFormat::text);
  return std::nullopt;
}

DataFile named_file(fs::path path) {
  if (path.extension() == ".idx" && path_exists(path)) {
    path.replace_extension(".bin");
  } else if (!path_exists(path) && path_exists(path.string() + ".idx")) {
    path += ".bin";
  }
  const std::optional<DataFile> file = classify_file(path);
  if (!file) {
    refuse(
        "{}: is binary, and in no known format; name it .bin if it holds uint16 ids, or .txt if it is text",
        path.string());
  }
  WG_REQUIRE(file->bytes > 0, "{}: is empty", path.string());
  return *file;
}

/// Every file below `folder` that is not hidden, sorted. Links to folders go to `skipped`: they could loop.
std::vector<fs::path> list_folder(const fs::path& folder, std::vector<fs::path>& skipped) {
  std::vector<fs::path> paths;
  try {
    for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
      // A run inside the folder of its own data is not more data.
      const bool is_run = entry->is_directory() && fs::exists(entry->path() / "run.json") &&
                          fs::exists(entry->path() / "metrics.jsonl");
      if (is_run || entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (entry->is_other() || (entry->is_directory() && entry->is_symlink())) {
        skipped.push_back(entry->path());
      } else if (!entry->is_directory()) {
        paths.push_back(entry->path());
      }
    }
  } catch (const fs::filesystem_error& error) {
    refuse("{}: cannot be listed: {}", folder.string(), error.code().message());
  }
  std::ranges::sort(paths);
  return paths;
}

/// A folder of tokens often holds their source too, and a folder of text holds .json files that describe it.
/// So a folder gives only its best kind of file: tokens, or else text and JSON Lines, or else .json.
std::vector<DataFile> folder_files(const fs::path& folder, const std::set<fs::path>& taken) {
  std::vector<fs::path> skipped;
  std::vector<fs::path> paths = list_folder(folder, skipped);
  std::erase_if(paths, [](fs::path path) {
    return path.extension() == ".idx" && path_exists(path.replace_extension(".bin"));
  });
  const auto is_json = [](const fs::path& path) {
    return lower_extension(path).find("json") != std::string::npos;
  };
  const auto is_notice = [](const fs::path& path) {
    return path.stem() == "README" || path.stem() == "LICENSE";
  };
  // Beside nothing but JSON, as in a downloaded data set, these two only describe it.
  const bool described =
      std::ranges::any_of(paths, is_json) &&
      std::ranges::all_of(paths, [&](const fs::path& path) { return is_json(path) || is_notice(path); });
  const auto preference = [&](const fs::path& path) {
    if (described && is_notice(path)) return -1;
    const std::string extension = lower_extension(path);
    return extension == ".bin" || extension == ".idx" ? 2 : extension == ".json" ? 0 : 1;
  };
  int best = 0;
  for (const fs::path& path : paths) best = std::max(best, preference(path));

  std::vector<DataFile> files;
  for (const fs::path& path : paths) {
    if (!taken.empty() && taken.contains(resolved(path))) continue;
    WG_REQUIRE(path.extension() != ".idx", "{}: has no .bin beside it", path.string());
    const std::optional<DataFile> file = preference(path) == best ? classify_file(path) : std::nullopt;
    if (!file) {
      skipped.push_back(path);
    } else if (file->bytes > 0 || file->holds_tokens()) {
      files.push_back(*file);
    }
  }
  WG_REQUIRE(!files.empty(), "{}: has no text, JSON Lines or token files{}", folder.string(),
             taken.empty() ? "" : ", apart from any validation data");
  if (!skipped.empty()) {
    logging::warning("{}: using {} file(s) and skipping {} of other kinds, such as {}", folder.string(),
                     files.size(), skipped.size(), skipped[0].lexically_relative(folder).string());
  }
  return files;
}

}  // namespace

std::string format_name(const DataFile& file) {
  constexpr const char* kNames[] = {"text", "JSON Lines", "llm.c shard", "bare uint16 ids", "Megatron"};
  return kNames[static_cast<int>(file.format)];
}

std::vector<DataFile> find_data_files(const std::vector<fs::path>& paths, const std::vector<DataFile>& taken,
                                      const ReadOptions& /*options*/, Split /*split*/) {
  WG_REQUIRE(!paths.empty(), "no data files were given");
  std::set<fs::path> taken_paths;
  for (const DataFile& file : taken) taken_paths.insert(resolved(file.path));
  const std::set<fs::path> named(paths.begin(), paths.end());
  std::vector<DataFile> files;
  for (const fs::path& path : paths) {
    std::error_code ignored;
    if (fs::is_directory(path, ignored)) {
      std::ranges::move(folder_files(path, taken_paths), std::back_inserter(files));
    } else if (path.extension() != ".idx" || !named.contains(fs::path(path).replace_extension(".bin"))) {
      // A shell's `data.*` names both files of a Megatron pair, which count once.
      files.push_back(named_file(path));
      if (taken_paths.contains(resolved(files.back().path))) {
        logging::warning("{}: is both training and validation data", files.back().path.string());
      }
    }
  }
  // A bare .bin has no header to vouch for it. Asking after the kind of each would slow a large set down.
  int asked = 0;
  for (const DataFile& file : files) {
    if (file.format == FileFormat::raw_uint16 && ++asked <= kBareFilesChecked)
      require_unpacked(InputFile(file.path).read(4096), file.path.string());
  }
  return files;
}

}  // namespace wg::data
