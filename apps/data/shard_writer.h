// Writing llm.c shards. Internal.
#pragma once

#include <deque>

#include <widegrad/apps/data/token_files.h>

namespace wg::data {

/// An llm.c header counts its tokens in an int32.
inline constexpr int64_t kMaxShardTokens = INT32_MAX;

/// Writes first `path`, and whenever one is full the next of NAME_000001.bin, NAME_000002.bin and so on. None
/// appears before finish(), which leaves no other shard of those names. It replaces only a shard at `path`,
/// and numbered ones that a ShardWriter made.
class ShardWriter {
 public:
  ShardWriter(std::filesystem::path path, const Vocabulary& vocabulary,
              int64_t shard_tokens = kMaxShardTokens, AtomicFile::Access access = AtomicFile::Access::usual);

  void write(std::span<const int32_t> ids);
  /// Returns the shards' paths.
  std::vector<std::filesystem::path> finish();

 private:
  std::filesystem::path path_of(int64_t shard) const;
  /// The numbered shards that are there. Refuses any file that would be lost.
  std::vector<std::filesystem::path> earlier_shards() const;
  void start_shard(AtomicFile::Access access = {});
  void end_shard();

  std::filesystem::path path_;
  Vocabulary vocabulary_;
  IdType type_;
  int64_t shard_tokens_, tokens_in_shard_ = 0;
  std::deque<AtomicFile> shards_;
};

}  // namespace wg::data
