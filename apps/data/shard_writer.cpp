#include <charconv>

#include <widegrad/apps/data/shard_writer.h>

namespace wg::data {
namespace {

namespace fs = std::filesystem;

std::optional<TokenFile> try_shard(const fs::path& path) {
  try {
    return open_token_file({path, FileFormat::llmc});
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

ShardWriter::ShardWriter(fs::path path, const Vocabulary& vocabulary, int64_t shard_tokens,
                         AtomicFile::Access access)
    : path_(std::move(path)),
      vocabulary_(vocabulary),
      type_(vocabulary_.size <= 65536 ? IdType(uint16_t{}) : IdType(uint32_t{})),
      shard_tokens_(shard_tokens) {
  WG_REQUIRE(shard_tokens > 0 && shard_tokens <= kMaxShardTokens, "a shard holds 1 to {} tokens, not {}",
             kMaxShardTokens, shard_tokens);
  earlier_shards();
  start_shard(access);
}

fs::path ShardWriter::path_of(int64_t shard) const {
  if (shard == 0) return path_;
  return path_.parent_path() /
         fmt::format("{}_{:06}{}", path_.stem().string(), shard, path_.extension().string());
}

std::vector<fs::path> ShardWriter::earlier_shards() const {
  std::error_code ignored;
  WG_REQUIRE(!fs::is_regular_file(path_, ignored) || fs::is_empty(path_) || try_shard(path_),
             "{}: exists and is not an llm.c shard; remove it or choose another name", path_.string());
  const auto is_part = [&](int64_t number) {
    const std::optional<TokenFile> shard = try_shard(path_of(number));
    return shard && shard->part == number;
  };
  std::vector<fs::path> shards;
  const std::string prefix = path_.stem().string() + "_";
  for (const auto& entry : fs::directory_iterator(fs::absolute(path_).parent_path(), ignored)) {
    const std::string name = entry.path().filename();
    int64_t number = 0;
    if (name.starts_with(prefix))
      std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
    if (number <= 0 || name != path_of(number).filename()) continue;
    if (is_part(number)) shards.push_back(path_of(number));
  }
  // One that only looks like the next part would be trained on with them.
  for (int64_t number = 1; number < std::ssize(shards_) || path_exists(path_of(number)); ++number) {
    WG_REQUIRE(!path_exists(path_of(number)) || is_part(number),
               "{}: is named as a part of this output, and is not known to be from an earlier one; remove it "
               "or choose another name",
               path_of(number).string());
  }
  return shards;
}

void ShardWriter::start_shard(AtomicFile::Access access) {
  const fs::path path = path_of(std::ssize(shards_));
  AtomicFile& shard =
      shards_.empty() ? shards_.emplace_back(path, access) : shards_.emplace_back(path, shards_.front());
  tokens_in_shard_ = 0;
  shard.write(shard_header(type_, 0, vocabulary_, 0));
}

void ShardWriter::end_shard() {
  shards_.back().overwrite(
      0, as_bytes(shard_header(type_, tokens_in_shard_, vocabulary_, std::ssize(shards_) - 1)));
  if (shards_.size() > 1) shards_.back().close();
}

void ShardWriter::write(std::span<const int32_t> ids) {
  while (!ids.empty()) {
    if (tokens_in_shard_ == shard_tokens_) {
      end_shard();
      start_shard();
    }
    const int64_t count = std::min<int64_t>(std::ssize(ids), shard_tokens_ - tokens_in_shard_);
    shards_.back().write(pack_ids(ids.first(count), type_));
    tokens_in_shard_ += count;
    ids = ids.subspan(count);
  }
}

std::vector<fs::path> ShardWriter::finish() {
  end_shard();
  // They go first, so that not even a kill leaves new shards among old ones.
  for (const fs::path& earlier : earlier_shards()) {
    if (std::error_code error; !fs::remove(earlier, error) && error)
      throw_write_error(earlier, error.value());
  }
  std::vector<fs::path> paths;
  for (AtomicFile& shard : shards_) {
    shard.commit();
    paths.push_back(path_of(std::ssize(paths)));
  }
  return paths;
}

}  // namespace wg::data
