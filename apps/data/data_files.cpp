#include <algorithm>
#include <optional>
#include <set>

#include <widegrad/apps/data/data_files.h>
#include <widegrad/apps/data/folders.h>
#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/apps/data/token_files.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

namespace fs = std::filesystem;

constexpr int kBareFilesChecked = 100;

DataFile named_file(fs::path path, const ReadOptions& options) {
  WG_REQUIRE(path != "-" || path_exists(path),
             "-: only `widegrad tokenize` reads standard input; give a file");
  if (path.extension() == ".idx" && path_exists(path)) {
    path.replace_extension(".bin");
  } else if (!path_exists(path) && path_exists(path.string() + ".idx")) {
    path += ".bin";
  }
  const std::optional<DataFile> file = classify_file(path, options);
  if (!file) {
    refuse(
        "{}: is binary, and in no known format; name it .bin if it holds uint16 ids, or .txt if it is text",
        path.string());
  }
  WG_REQUIRE(file->bytes > 0, "{}: is empty", path.string());
  return *file;
}

}  // namespace

AtomicFile::Access access_of_copy(const std::vector<DataFile>& files) {
  const auto is_public = [](const DataFile& file) {
    std::error_code ignored;
    return file.piped ||
           (fs::status(file.path, ignored).permissions() & fs::perms::others_read) != fs::perms::none;
  };
  return std::ranges::all_of(files, is_public) ? AtomicFile::Access::usual : AtomicFile::Access::owner;
}

std::string lower_extension(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

fs::path resolved(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(path, ignored);
}

std::optional<DataFile> classify_file(const fs::path& path, const ReadOptions& options) {
  InputFile file(path);
  const std::string start = file.read(4096), extension = lower_extension(path);
  const auto as = [&](FileFormat format) { return DataFile{path, format, file.size()}; };
  if (extension == ".bin" && path_exists(megatron_index_of(path))) return as(FileFormat::megatron);
  if (has_llmc_magic(as_bytes(start))) return as(FileFormat::llmc);
  if (extension == ".bin") return as(FileFormat::raw_uint16);
  const ByteStream stream(path);
  const std::optional<FileFormat> format = detect_format(path, stream, options);
  if (!format) return std::nullopt;
  return DataFile{path, *format, file.size(), stream.compression()};
}

std::string format_name(const DataFile& file) {
  constexpr const char* kNames[] = {"text", "JSON Lines", "llm.c shard", "bare uint16 ids", "Megatron",
                                    "JSON", "CSV",        "TSV",         "Parquet"};
  return kNames[static_cast<int>(file.format)] + (file.compression.empty() ? "" : ", " + file.compression);
}

std::vector<DataFile> find_data_files(const std::vector<fs::path>& paths, const std::vector<DataFile>& taken,
                                      const ReadOptions& options, Split split) {
  WG_REQUIRE(!paths.empty(), "no data files were given");
  require_valid(options);
  std::set<fs::path> taken_paths;
  for (const DataFile& file : taken) taken_paths.insert(resolved(file.path));
  const std::set<fs::path> named(paths.begin(), paths.end());
  std::vector<DataFile> files;
  for (const fs::path& path : paths) {
    std::error_code ignored;
    if (fs::is_directory(path, ignored)) {
      std::ranges::move(folder_files(path, taken_paths, options, split), std::back_inserter(files));
    } else if (path.extension() != ".idx" || !named.contains(fs::path(path).replace_extension(".bin"))) {
      // A shell's `data.*` names both files of a Megatron pair, which count once.
      files.push_back(named_file(path, options));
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
