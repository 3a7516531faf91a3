// Files of token ids: llm.c shards, nanoGPT's bare uint16, and Megatron's .bin with .idx. Internal.
#pragma once

#include <deque>
#include <optional>
#include <variant>

#include <widegrad/apps/data/data_files.h>
#include <widegrad/core/file.h>

namespace wg::data {

/// The type of some ids, given by a zero of that type.
using IdType = std::variant<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, int64_t>;

inline int64_t size_of(IdType type) {
  return std::visit([](auto id) { return static_cast<int64_t>(sizeof id); }, type);
}

/// `ids` as an array of `type`, which holds every one of them.
std::vector<std::byte> pack_ids(std::span<const int32_t> ids, IdType type);

struct TokenFile {
  MappedFile file;
  IdType type;
  std::span<const std::byte> ids;
  std::string format;  ///< Such as "llm.c shard, uint16".
  std::optional<int64_t> documents;
};

/// Maps a file and checks its header and size, in a time that does not grow with it.
TokenFile open_token_file(const DataFile& file);

/// True for any of llm.c's files, tokens or not.
bool has_llmc_magic(std::span<const std::byte> bytes);

std::filesystem::path megatron_index_of(const std::filesystem::path& bin);

/// An llm.c header counts its tokens in an int32.
inline constexpr int64_t kMaxShardTokens = INT32_MAX;

/// Writes llm.c shards: first `path`, and whenever one is full the next of NAME_000001.bin, NAME_000002.bin
/// and so on. None appears before finish(), and none replaces anything but another shard.
class ShardWriter {
 public:
  ShardWriter(std::filesystem::path path, int64_t vocab_size, int64_t shard_tokens = kMaxShardTokens);

  void write(std::span<const int32_t> ids);
  /// Returns the shards' paths.
  std::vector<std::filesystem::path> finish();

 private:
  std::filesystem::path path_of(int64_t shard) const;
  void start_shard();
  void end_shard();

  std::filesystem::path path_;
  IdType type_;
  int64_t shard_tokens_, tokens_in_shard_ = 0;
  std::deque<AtomicFile> shards_;
};

}  // namespace wg::data
