// The copy of its tokenizer that a run keeps: writing, checking and mending it.
#include <algorithm>

#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/core/file.h>
#include <widegrad/core/json.h>
#include <widegrad/core/log.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

constexpr const char *kTokenizerCopy = "tokenizer", *kTokenizerSums = "tokenizer.checksums";

using FileSums = std::map<std::string, std::string>;

/// Empty for a run that has none, or none that can be read.
FileSums recorded_sums(const fs::path& run) {
  FileSums sums;
  try {
    for (const auto& [name, sum] : Json::read(run / kTokenizerSums).members())
      sums[name] = sum.as<std::string>();
  } catch (const InputError&) {
    sums.clear();
  }
  return sums;
}

bool has_sum(const fs::path& file, const std::string& sum) {
  try {
    return file_checksum(file) == sum;
  } catch (const InputError&) {
    return false;
  }
}

void set_aside(const fs::path& file) {
  std::string aside = file.string() + ".old";
  for (int n = 2; path_exists(aside); ++n) aside = fmt::format("{}.old-{}", file.string(), n);
  fs::rename(file, aside);
  logging::warning("{} is not as the run wrote it, and is now {}", shown_path(file), shown_path(aside));
}

bool is_read_from(const TokenizerSource& source, const fs::path& folder) {
  std::error_code ignored;
  return !source.folder.empty() && fs::equivalent(source.folder, folder, ignored);
}

/// All that can be told without checksums: it can be read, and lacks none of `wanted`.
bool looks_whole(const fs::path& copy, const data::TokenizerFiles& wanted) {
  try {
    TokenizerSource::open(copy).files();
  } catch (const InputError&) {
    return false;
  }
  return std::ranges::all_of(wanted, [&](const auto& file) { return path_exists(copy / file.first); });
}

}  // namespace

std::string tokenizer_damage(const fs::path& run) {
  for (const auto& [name, sum] : recorded_sums(run)) {
    const fs::path file = run / kTokenizerCopy / name;
    if (has_sum(file, sum)) continue;
    const std::string advice = "pass the original with --tokenizer, with which a resume also mends the run";
    if (!path_exists(file)) return fmt::format("{} is missing; {}", shown_path(file), advice);
    return fmt::format("{} is damaged or was edited; {}. To keep an edit, delete {}", shown_path(file),
                       advice, shown_path(run / kTokenizerSums));
  }
  return "";
}

void TokenizerSource::save_in_run(const fs::path& run) const {
  const fs::path to = run / kTokenizerCopy;
  if (held.empty() && is_read_from(*this, to)) return;
  const data::TokenizerFiles written = files();
  FileSums earlier = recorded_sums(run), sums;
  for (const auto& [name, text] : written) sums[name] = checksum(as_bytes(text));
  // What a link leads to is not the run's.
  if (path_exists(to) && !fs::is_directory(fs::symlink_status(to))) set_aside(to);
  make_folder(to);
  for (const char* name : nn::detail::kHfCompanions) {
    const fs::path file = to / name;
    if (sums.contains(name) && has_sum(file, sums.at(name))) continue;
    if (has_sum(file, earlier[name])) fs::remove(file);
    if (path_exists(file)) set_aside(file);
    if (written.contains(name)) write_file(file, written.at(name));
  }
  write_file(run / kTokenizerSums, Json(sums).dump(2) + "\n");
}

void TokenizerSource::mend_in_run(const fs::path& run) const {
  const fs::path copy = run / kTokenizerCopy;
  if (is_read_from(*this, copy)) return;
  if (recorded_sums(run).empty() ? looks_whole(copy, files()) : tokenizer_damage(run).empty()) return;
  save_in_run(run);
  logging::info("the run's tokenizer was damaged or incomplete, and is written anew");
}

}  // namespace wg::train
