#include <algorithm>
#include <map>
#include <utility>

#include <fmt/ranges.h>

#include <widegrad/apps/data/folders.h>
#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

namespace fs = std::filesystem;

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

bool is_among(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool is_token_file(const fs::path& path) { return is_among(lower_extension(path), {".bin", ".idx"}); }

/// A folder of tokens often holds their source too, so it gives nothing but the tokens.
std::vector<DataFile> token_files_among(const std::vector<fs::path>& paths, const ReadOptions& options,
                                        std::vector<fs::path>& skipped) {
  std::vector<DataFile> files;
  for (const fs::path& path : paths) {
    if (path.extension() == ".idx") {
      WG_REQUIRE(path_exists(fs::path(path).replace_extension(".bin")), "{}: has no .bin beside it",
                 path.string());
    } else {
      const std::optional<DataFile> file = is_token_file(path) ? classify_file(path, options) : std::nullopt;
      file ? files.push_back(*file) : skipped.push_back(path);
    }
  }
  return files;
}

bool is_about_the_data(const fs::path& path) {
  const fs::path name = plain_name(path);
  const std::string stem = name.stem();
  return is_among(name.extension(), {"", ".md", ".txt", ".rst", ".cff", ".bib"}) &&
         (is_among(stem.substr(0, stem.find_first_of("_-.")), {"readme", "license", "licence"}) ||
          is_among(stem, {"copying", "notice", "citation", "changelog", "requirements", "md5sums",
                          "sha256sums", "checksums", "_metadata", "_common_metadata"}));
}

bool is_script(const fs::path& path) {
  return is_among(plain_name(path), {"makefile", "dockerfile"}) ||
         is_among(plain_name(path).extension(),
                  {".py", ".ipynb", ".sh", ".bat", ".r", ".js", ".pl", ".yaml", ".yml", ".toml", ".cfg",
                   ".ini", ".lock", ".md5", ".sha256"});
}

/// A .json file such as dataset_info.json: one object or a list, which starts with no record.
bool is_description(const DataFile& file, const ReadOptions& options) {
  if (plain_name(file.path).extension() != ".json") return false;
  ByteStream stream(file.path);
  const size_t first = stream.start().find_first_of("[{");
  const bool list = first != std::string::npos && stream.start()[first] == '[';
  const std::unique_ptr<RecordReader> records = read_json(stream, options);
  const std::optional<Record> record = records->next();
  if (!record || names_a_document(record->fields, options)) return false;
  return list || (record->fault.empty() && !records->next());
}

/// Sorts a folder's files by what they are for, and gives those that are data.
std::vector<DataFile> data_among(const fs::path& folder, const std::vector<fs::path>& paths,
                                 const ReadOptions& options, std::vector<fs::path>& skipped) {
  std::vector<DataFile> records, prose, scripts, descriptions;
  std::optional<fs::path> binary;
  const bool all_text = options.format == "text";
  for (const fs::path& path : paths) {
    if (is_about_the_data(path) && !all_text) {
      skipped.push_back(path);
      continue;
    }
    const bool script = is_script(path) && !all_text;
    const std::optional<DataFile> file =
        classify_file(path, script ? ReadOptions{.format = "text"} : options);
    if (!file) {
      skipped.push_back(binary.emplace(path));
    } else if (file->bytes > 0) {
      const bool plain = file->format == FileFormat::text || file->holds_tokens();
      (script                           ? scripts
       : plain                          ? prose
       : is_description(*file, options) ? descriptions
                                        : records)
          .push_back(*file);
    }
  }
  const auto shown = [&](const std::vector<DataFile>& files) {
    return files[0].path.lexically_relative(folder).string();
  };
  WG_REQUIRE(records.empty() || prose.empty(),
             "{}: holds both records, such as {}, and plain text, such as {}; name the files that are data",
             folder.string(), shown(records), shown(prose));
  std::vector<DataFile> files = std::move(records.empty() ? prose : records);
  // A few scripts make or load the data. Many may be the data.
  WG_REQUIRE(
      files.empty() || scripts.size() <= std::max<size_t>(files.size(), 5),
      "{}: holds {} scripts, such as {}, beside {}; name the files that are data, or give --format text "
      "to take every file as text",
      folder.string(), scripts.size(), shown(scripts), shown(files));
  WG_REQUIRE(
      !files.empty() || !binary,
      "{}: has no data that can be read; {} is binary, and in no known format, so save it as Parquet or "
      "JSON Lines if it is the data",
      folder.string(), binary->lexically_relative(folder).string());
  // Objects that are alone in the folder are records after all, and reading them says what they lack.
  if (files.empty()) files.swap(descriptions.size() >= scripts.size() ? descriptions : scripts);
  for (const std::vector<DataFile>* unused : {&scripts, &descriptions}) {
    for (const DataFile& file : *unused) skipped.push_back(file.path);
  }
  return files;
}

struct SplitName {
  std::string_view split;  ///< "train", "validation", "test" or empty.
  bool whole = false;      ///< A folder or the file has no other word in its name.
  bool last = false;       ///< It is held out, and no other word follows its word.
};

/// The last part of the path that is called just as a split is decides, and without one the last such word.
SplitName split_of(const fs::path& relative) {
  SplitName found;
  for (const fs::path& part : relative.parent_path() / plain_name(relative).stem()) {
    std::string_view split;
    std::string word;
    int words = 0, place = 0;
    for (const uint8_t c : part.string() + "/") {
      if (std::isalpha(c)) {
        word += static_cast<char>(std::tolower(c));
        continue;
      }
      if (is_among(word, {"train", "training"})) split = "train";
      if (is_among(word, {"validation", "valid", "val", "dev", "eval"})) split = "validation";
      if (word == "test") split = "test";
      if (is_among(word, {"validation", "valid", "val", "dev", "eval", "test"})) place = words + 1;
      words += is_among(std::exchange(word, ""), {"", "of"}) ? 0 : 1;  // as in train-00000-of-00002
    }
    if (!split.empty() && (words == 1 || !found.whole)) found = {split, words == 1, place == words};
  }
  return found;
}

/// Where the files are a training split and others, keeps those that are asked for.
void keep_split(const fs::path& folder, std::vector<DataFile>& files, Split wanted, bool strict) {
  const auto name = [&](const DataFile& file) { return split_of(file.path.lexically_relative(folder)); };
  // Among other texts, these words count only as whole names.
  const bool prose = std::ranges::any_of(files, [&](const DataFile& file) {
    return file.format == FileFormat::text && name(file).split.empty();
  });
  const auto split = [&](const DataFile& file) {
    const SplitName own = name(file);
    return prose && !own.whole ? std::string_view() : own.split;
  };
  std::set<std::string_view> splits;
  for (const DataFile& file : files) splits.insert(split(file));
  // Beside a test.jsonl the other files are the training split. A corpus of text may well have a folder
  // test/.
  const auto is_held_out = [&](const DataFile& file) {
    if (file.format != FileFormat::text) return name(file).last;
    return name(file).whole && !file.path.lexically_relative(folder).has_parent_path();
  };
  if (splits.erase("") > 0 && strict && std::ranges::any_of(files, is_held_out)) splits.insert("train");
  if (!splits.contains("train") || splits.size() < 2) return;
  const std::string_view kept = wanted == Split::train          ? "train"
                                : splits.contains("validation") ? "validation"
                                                                : "test";
  const auto is_other = [&](const DataFile& file) {
    return (split(file).empty() ? "train" : split(file)) != kept;
  };
  logging::warning("{}: holds the splits {}; using {}, and leaving out the rest, such as {}", folder.string(),
                   fmt::join(splits, ", "), kept,
                   std::ranges::find_if(files, is_other)->path.lexically_relative(folder).string());
  std::erase_if(files, is_other);
}

void warn_of_held_out_names(const fs::path& folder, const std::vector<DataFile>& files) {
  const auto held_out = [&](const DataFile& file) {
    const SplitName name = split_of(file.path.lexically_relative(folder));
    return name.whole && name.split != "train";
  };
  const auto found = std::ranges::find_if(files, held_out);
  if (found == files.end() || std::ranges::all_of(files, held_out)) return;
  logging::warning(
      "{}: is named as held-out data, and is used with the rest of its folder; name the files to use",
      found->path.string());
}

/// Files whose names differ only in their format of records or their compression are copies of one another.
void drop_copies(std::vector<DataFile>& files) {
  std::map<fs::path, fs::path> seen;
  std::vector<std::string> copies;
  std::erase_if(files, [&](const DataFile& file) {
    const fs::path name = plain_name(file.path);
    const auto [first, fresh] =
        seen.emplace(file.path.parent_path() / (format_by_name(name) ? name.stem() : name), file.path);
    // Names that differ in their case are other files.
    const fs::path& other = first->second;
    if (fresh || (plain_name(other) == name && other.extension() == file.path.extension())) return false;
    copies.push_back(
        fmt::format("{} is taken for a copy of {}", file.path.string(), other.filename().string()));
    return true;
  });
  if (copies.empty()) return;
  logging::warning("{}, and is left out{}; to use both, name both", copies[0],
                   copies.size() > 1 ? fmt::format(", as are {} more", copies.size() - 1) : "");
}

}  // namespace

bool accompanies_data(const fs::path& path) { return is_about_the_data(path) || is_script(path); }

std::vector<DataFile> folder_files(const fs::path& folder, const std::set<fs::path>& taken,
                                   const ReadOptions& options, Split split) {
  std::vector<fs::path> skipped;
  const std::vector<fs::path> paths = list_folder(folder, skipped);
  std::vector<DataFile> files;
  const bool tokens = std::ranges::any_of(paths, is_token_file);
  if (tokens) {
    files = token_files_among(paths, options, skipped);
  } else {
    files = data_among(folder, paths, options, skipped);
    drop_copies(files);
  }
  if (!tokens || options.strict_splits) keep_split(folder, files, split, options.strict_splits);
  std::erase_if(files,
                [&](const DataFile& file) { return !taken.empty() && taken.contains(resolved(file.path)); });
  warn_of_held_out_names(folder, files);
  WG_REQUIRE(!files.empty(), "{}: has no text, records or token files{}", folder.string(),
             taken.empty() ? "" : ", apart from any validation data");
  std::vector<std::string> names;
  for (const fs::path& path : std::span(skipped).first(std::min<size_t>(skipped.size(), 5)))
    names.push_back(path.lexically_relative(folder));
  if (!skipped.empty()) {
    logging::warning("{}: using {} file(s) and skipping {} of other kinds, such as {}", folder.string(),
                     files.size(), skipped.size(), fmt::join(names, ", "));
  }
  return files;
}

}  // namespace wg::data
