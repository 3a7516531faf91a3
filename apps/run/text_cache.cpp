#include <algorithm>
#include <cstdio>

#include <sys/stat.h>
#include <unistd.h>

#include <widegrad/apps/data/unnamed_file.h>
#include <widegrad/apps/run/progress.h>
#include <widegrad/apps/run/signals.h>
#include <widegrad/apps/run/text_cache.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

constexpr const char* kTokensFolder = "tokenized";

/// Shows how much of some files has been read, and ends the work once `stop` says so.
class TextProgress {
 public:
  TextProgress(std::string label, int64_t total, std::function<bool()> stop, bool shown = true)
      : stop_(std::move(stop)) {
    if (shown) bar_.emplace(std::move(label), total, 0, Progress::Unit::bytes);
  }

  void operator()(int64_t bytes) {
    WG_ENSURE(!stop_(), "interrupted");
    if (bar_ && bytes > 0) bar_->update(done_ += bytes);
  }

 private:
  std::function<bool()> stop_;
  std::optional<Progress> bar_;
  int64_t done_ = 0;
};

/// The key of one of the cache's files, or of the hidden one in which it is written. Empty for any other.
std::string cache_key_of(const std::string& name) {
  char key[17] = {}, kind[6] = {};
  std::sscanf(name.c_str() + (name.starts_with('.') ? 1 : 0), "%16[0-9a-f].%5[a-z]", key, kind);
  const std::string_view extension = kind;
  return std::string_view(key).size() == 16 &&
                 (extension == "ids" || extension == "index" || extension == "sum")
             ? key
             : "";
}

fs::path temporary_folder() {
  const char* const folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/tmp";
}

}  // namespace

TextCache::TextCache(const fs::path& run, const TokenizerSource& tokenizer, dist::Communicator& communicator,
                     int threads)
    : folder_(run / kTokensFolder),
      tokenizer_(tokenizer.tokenizer.checksum()),
      communicator_(communicator),
      threads_(threads) {}

TextCache::~TextCache() {
  if (!written_.empty())
    remove_files([&](const std::string& name) { return written_.contains(cache_key_of(name)); });
}

bool TextCache::has_tokens(const fs::path& run) {
  std::error_code ignored;
  return std::ranges::any_of(
      fs::directory_iterator(run / kTokensFolder, ignored),
      [](const fs::directory_entry& entry) { return entry.path().extension() == ".index"; });
}

void TextCache::keep() {
  written_.clear();
  if (communicator_.rank() == 0)
    remove_files([&](const std::string& name) { return !used_.contains(cache_key_of(name)); });
}

void TextCache::remove_files(const std::function<bool(const std::string&)>& unwanted) const {
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder_, error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!cache_key_of(name).empty() && unwanted(name)) fs::remove(entry->path(), ignored);
  }
  rmdir(folder_.c_str());  // if it is empty
}

bool TextCache::is_intact(const data::TextJob& job, const std::string& key) const {
  if (!path_exists(index_file(key))) return false;
  try {
    data::TokenizedText(job, ids_file(key), index_file(key)).verify();
    return true;
  } catch (const InputError& error) {
    logging::warning("the run's tokens are damaged, so they are made again: {}", error.what());
    return false;
  }
}

/// Returns the key of files that hold the job's tokens.
std::string TextCache::prepare(const data::TextJob& job, const Stop& stop) {
  const auto read_key = [&] {
    TextProgress progress("check data", job.bytes(), stop);
    return data::text_key(job, tokenizer_, std::ref(progress));
  };
  std::string key = read_key();
  used_.insert(key);
  if (is_intact(job, key)) {
    for (const fs::path& file : {ids_file(key), index_file(key)})
      chmod(file.c_str(), 0600);  // a copy may not be
    return key;
  }

  // What a killed process or the damage has left may take the room that is needed.
  remove_files([&](const std::string& name) { return name.starts_with('.') || cache_key_of(name) == key; });
  written_.insert(key);
  make_folder(folder_);
  logging::info("tokenizing {} of text into {}", format_bytes(job.bytes()), shown_path(folder_));
  // The tokens are a copy of the text, which may be private by its own mode or by a folder's.
  AtomicFile ids(ids_file(key), AtomicFile::Access::owner), index(index_file(key), AtomicFile::Access::owner);
  {
    TextProgress progress("tokenize", job.bytes(), stop);
    data::write_tokenized_text(
        job, [&](auto bytes) { ids.write(bytes); }, [&](auto bytes) { index.write(bytes); },
        std::ref(progress));
  }
  WG_REQUIRE(read_key() == key, "{}{}: changed while it was being tokenized; run the command again",
             job.files[0].path.string(), job.files.size() > 1 ? " or a file after it" : "");
  ids.commit();
  index.commit();
  return key;
}

data::TokenizedText TextCache::tokens_of(const data::TextJob& job) {
  const StopSignals signals("\n");  // so that unfinished files are removed
  const int own_threads = num_threads();
  const wg::detail::ScopeExit restore([&] { set_num_threads(own_threads); });
  if (communicator_.rank() == 0) set_num_threads(threads_);
  const std::string key = together_without_timeout(communicator_, "tokenizing", [&](const Stop& stop) {
    return communicator_.rank() == 0 ? prepare(job, stop) : "";
  })[0];
  std::optional<data::TokenizedText> text;
  together_without_timeout(communicator_, "opening the tokens", [&](const Stop& stop) {
    for (const fs::path& file : {ids_file(key), index_file(key)}) await_path(file, communicator_);
    text.emplace(job, ids_file(key), index_file(key));
    WG_ENSURE(!stop(), "interrupted");
    return std::string();
  });
  return text.value();
}

std::string TextCache::prepare_checksum(const std::vector<data::TokenFile>& files, const Stop& stop) {
  // No write leaves a file's time of change as it was, whatever is done to its other times.
  std::vector<int64_t> states;
  int64_t bytes = 0;
  for (const data::TokenFile& each : files) {
    struct stat state = {};
    WG_REQUIRE(stat(each.file.path().c_str(), &state) == 0, "{}: is gone", each.file.path().string());
    states.insert(states.end(),
                  {int64_t(state.st_ino), state.st_size, state.st_ctim.tv_sec, state.st_ctim.tv_nsec});
    bytes += std::ssize(each.ids);
  }
  const std::string key = checksum(std::as_bytes(std::span(states)));
  const fs::path file = folder_ / (key + ".sum");
  const auto sealed = [](const std::string& sum) { return sum + checksum(as_bytes(sum)); };
  used_.insert(key);
  if (const std::string kept = path_exists(file) ? InputFile(file).read(32) : "";
      kept.size() == 32 && kept == sealed(kept.substr(0, 16)))
    return kept.substr(0, 16);
  TextProgress progress("check data", bytes, stop);
  std::string sum = data::checksum_of_ids(files, std::ref(progress));
  written_.insert(key);
  make_folder(folder_);
  write_file(file, sealed(sum));
  return sum;
}

std::string TextCache::checksum_of(const std::vector<data::TokenFile>& files) {
  const StopSignals signals("\n");
  return together_without_timeout(communicator_, "checking the tokens", [&](const Stop& stop) {
    return communicator_.rank() == 0 ? prepare_checksum(files, stop) : "";
  })[0];
}

data::TokenizedText TemporaryText::tokens_of(const data::TextJob& job) {
  std::optional<data::TokenizedText> text;
  together_without_timeout(communicator_, "tokenizing", [&](const std::function<bool()>& stop) {
    data::UnnamedFile ids(temporary_folder()), index(temporary_folder());
    TextProgress progress("tokenize", job.bytes(), stop, communicator_.rank() == 0);
    data::write_tokenized_text(
        job, [&](auto bytes) { ids.append(bytes); }, [&](auto bytes) { index.append(bytes); },
        std::ref(progress));
    text.emplace(job, ids.path(), index.path());
    return std::string();
  });
  return text.value();
}

}  // namespace wg::train
