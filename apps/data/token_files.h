// Files of token ids: llm.c shards, nanoGPT's bare uint16, and Megatron's .bin with .idx. Internal.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include <widegrad/apps/data/data_files.h>
#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/core/file.h>

namespace wg::data {

/// The type of some ids, given by a zero of that type.
using IdType = std::variant<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, int64_t>;

inline int64_t size_of(IdType type) {
  return std::visit([](auto id) { return static_cast<int64_t>(sizeof id); }, type);
}

/// `ids` as an array of `type`, which holds every one of them.
std::vector<std::byte> pack_ids(std::span<const int32_t> ids, IdType type);

/// What a tokenizer's first ids stand for. One that only adds tokens after those has the same.
struct Vocabulary {
  int64_t size;
  uint64_t hash;

  bool operator==(const Vocabulary&) const = default;
};

Vocabulary vocabulary_of(const Tokenizer& tokenizer, int64_t size);

struct TokenFile {
  MappedFile file;
  IdType type;
  std::span<const std::byte> ids;
  std::string format;  ///< Such as "llm.c shard, uint16".
  std::optional<int64_t> documents;
  std::optional<Vocabulary> vocabulary = {};  ///< A shard from ShardWriter says which made it,
  int64_t part = 0;                           ///< and its number among those of one output.
};

/// Maps a file and checks its header and size, in a time that does not grow with it.
TokenFile open_token_file(const DataFile& file);

/// Refuses a shard that was made with another tokenizer. Bytes beside a larger `vocab_size` stand for one
/// that is not known, and the files then only have to agree. Returns what they say.
std::optional<Vocabulary> require_one_tokenizer(const std::vector<DataFile>& files,
                                                const Tokenizer& tokenizer, int64_t vocab_size);

/// Of every byte of their ids. `on_bytes` is told of each further stretch.
std::string checksum_of_ids(const std::vector<TokenFile>& files,
                            const std::function<void(int64_t)>& on_bytes);

/// True for any of llm.c's files, tokens or not.
bool has_llmc_magic(std::span<const std::byte> bytes);

std::filesystem::path megatron_index_of(const std::filesystem::path& bin);

/// For shard_writer.h: the header of an llm.c shard, with the vocabulary in a part that llm.c does not read.
std::string shard_header(IdType type, int64_t tokens, const Vocabulary& vocabulary, int64_t part);

}  // namespace wg::data
