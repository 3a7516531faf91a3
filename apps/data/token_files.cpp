#include <algorithm>
#include <cstring>
#include <map>

#include <widegrad/apps/data/token_files.h>

namespace wg::data {
namespace {

constexpr int64_t kShardHeaderBytes = 1024;
/// A Vocabulary follows it, and then the number of the part.
constexpr std::string_view kShardMark = "widegrad";
constexpr int64_t kShardMarkAt = 512, kShardPartAt = 536;

struct LlmcKind {
  int32_t magic, version;
  std::optional<IdType> type;  // none when it holds no tokens
  std::string_view name;
};

constexpr LlmcKind kLlmcKinds[] = {
    {20240520, 1, uint16_t{}, "shard"},  {20240801, 7, uint32_t{}, "shard"},
    {20240522, 0, {}, "evaluation set"}, {20240326, 0, {}, "file of GPT-2 weights"},
    {20240327, 0, {}, "debug state"},    {20240803, 0, {}, "file of Llama weights"},
    {20240328, 0, {}, "tokenizer"},      {20240527, 0, {}, "optimizer state"}};

template <class T>
T value_at(std::span<const std::byte> bytes, int64_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

/// Finds a kind by its magic in either byte order.
const LlmcKind* find_llmc_kind(std::span<const std::byte> bytes) {
  if (bytes.size() < 4) return nullptr;
  const auto magic = value_at<uint32_t>(bytes, 0);
  for (const LlmcKind& kind : kLlmcKinds) {
    const auto wanted = static_cast<uint32_t>(kind.magic);
    if (magic == wanted || magic == __builtin_bswap32(wanted)) return &kind;
  }
  return nullptr;
}

std::string format_name(std::string_view layout, IdType type) {
  const bool is_signed = std::visit([](auto id) { return std::is_signed_v<decltype(id)>; }, type);
  return fmt::format("{}, {}int{}", layout, is_signed ? "" : "u", 8 * size_of(type));
}

TokenFile open_llmc(const MappedFile& file) {
  const std::string name = file.path().string();
  const auto bytes = file.bytes();
  const LlmcKind* kind = find_llmc_kind(bytes);
  WG_REQUIRE(kind, "{}: is not an llm.c shard", name);
  if (!kind->type) refuse("{}: is an llm.c {}, not a shard of tokens", name, kind->name);
  WG_REQUIRE(value_at<int32_t>(bytes, 0) == kind->magic, "{}: is a big-endian llm.c shard; swap its bytes",
             name);
  WG_REQUIRE(file.size() >= kShardHeaderBytes,
             "{}: is truncated: it has {} bytes, and an llm.c header has {}", name, file.size(),
             kShardHeaderBytes);
  const int64_t version = value_at<int32_t>(bytes, 4), tokens = value_at<int32_t>(bytes, 8);
  WG_REQUIRE(version == kind->version, "{}: is an llm.c shard of version {}; only version {} is known", name,
             version, kind->version);
  const int64_t needed = kShardHeaderBytes + tokens * size_of(*kind->type);
  WG_REQUIRE(file.size() == needed, "{}: {}: its header counts {} tokens, which take {} bytes, but it has {}",
             name, file.size() < needed ? "is truncated" : "is too long", tokens, needed, file.size());
  TokenFile shard = {file, *kind->type, bytes.subspan(kShardHeaderBytes),
                     format_name("llm.c shard", *kind->type)};
  if (as_text(bytes.subspan(kShardMarkAt)).starts_with(kShardMark))
    shard.vocabulary = value_at<Vocabulary>(bytes, kShardMarkAt + std::ssize(kShardMark));
  shard.part = shard.vocabulary ? value_at<int64_t>(bytes, kShardPartAt) : 0;
  return shard;
}

/// With no header to check, this looks for the two mix-ups that would otherwise train on nonsense.
TokenFile open_raw(const MappedFile& file) {
  const std::string name = file.path().string();
  const auto start = file.bytes().first(std::min<size_t>(file.bytes().size(), 8192));
  constexpr size_t kEnoughToJudge = 128;
  const auto is_ascii_text = [](char c) { return (c >= ' ' && c <= '~') || (c >= '\t' && c <= '\r'); };
  WG_REQUIRE(start.size() < kEnoughToJudge || !std::ranges::all_of(as_text(start), is_ascii_text),
             "{}: holds text, but a .bin file is read as uint16 ids; name it .txt", name);
  uint16_t largest[2] = {};
  for (size_t i = 0; i < start.size() / 2; ++i) {
    largest[i % 2] = std::max(largest[i % 2], value_at<uint16_t>(start, 2 * i));
  }
  WG_REQUIRE(
      start.size() < kEnoughToJudge || file.size() % 4 != 0 || largest[1] > 3 || largest[0] < 32,
      "{}: looks like 32-bit or 64-bit ids, but a bare .bin file is read as uint16; if it is Megatron's, "
      "put its .idx beside it",
      name);
  WG_REQUIRE(file.size() > 0 && file.size() % 2 == 0,
             "{}: is truncated, or does not hold uint16 ids: it has {} bytes", name, file.size());
  return {file, uint16_t{}, file.bytes(), format_name("bare ids", uint16_t{})};
}

IdType megatron_id_type(int code, std::string_view name) {
  const std::map<int, IdType> types = {{1, uint8_t{}}, {2, int8_t{}},  {3, int16_t{}},
                                       {4, int32_t{}}, {5, int64_t{}}, {8, uint16_t{}}};
  WG_REQUIRE(types.contains(code), "{}: has dtype code {}, which is not a type of integer", name, code);
  return types.at(code);
}

TokenFile open_megatron(const MappedFile& file) {
  using namespace std::string_view_literals;
  constexpr int64_t kHeaderBytes = 34;
  const MappedFile index(megatron_index_of(file.path()));
  const std::string name = index.path().string();
  const auto bytes = index.bytes();
  WG_REQUIRE(index.size() >= kHeaderBytes && as_text(bytes).starts_with("MMIDIDX\0\0"sv),
             "{}: is not a Megatron index: it lacks the MMIDIDX header", name);
  const auto version = value_at<uint64_t>(bytes, 9);
  WG_REQUIRE(version == 1, "{}: is a Megatron index of version {}; only version 1 is known", name, version);
  const IdType type = megatron_id_type(value_at<uint8_t>(bytes, 17), name);
  const auto sequences = value_at<int64_t>(bytes, 18), boundaries = value_at<int64_t>(bytes, 26);
  WG_REQUIRE(std::min(sequences, boundaries) >= 0 && std::max(sequences, boundaries) <= index.size() &&
                 kHeaderBytes + 12 * sequences + 8 * boundaries <= index.size(),
             "{}: is truncated: {} bytes cannot index {} sequences", name, index.size(), sequences);
  const int64_t extra = index.size() - (kHeaderBytes + 12 * sequences + 8 * boundaries);
  WG_REQUIRE(extra == 0, "{}: {}", name,
             extra == sequences ? "is multimodal, which is not supported" : "is longer than its header says");

  // The .bin is read as one sequence, so each entry has to end where the next starts. Checking them all would
  // take a time that grows with the data.
  const auto start_of = [&](int64_t i) {
    return value_at<int64_t>(bytes, kHeaderBytes + 4 * sequences + 8 * i);
  };
  const auto end_of = [&](int64_t i) {
    const int64_t length = value_at<int32_t>(bytes, kHeaderBytes + 4 * i), start = start_of(i);
    WG_REQUIRE(length >= 0 && start >= 0 && start < INT64_MAX / 2, "{}: sequence {} is damaged", name, i);
    return start + length * size_of(type);
  };
  for (int64_t i = 0; i < sequences; i += sequences / 256 + 1) {
    WG_REQUIRE(start_of(i) == (i == 0 ? 0 : end_of(i - 1)),
               "{}: sequence {} does not follow the one before it", name, i);
    index.release(bytes);
  }
  const int64_t needed = sequences == 0 ? 0 : end_of(sequences - 1);
  WG_REQUIRE(file.size() == needed, "{}: {}: it has {} bytes, but {} indexes {}", file.path().string(),
             file.size() < needed ? "is truncated" : "is too long", file.size(), name, needed);
  index.require_unchanged();
  return {file, type, file.bytes(), format_name("Megatron", type), std::max<int64_t>(boundaries - 1, 0)};
}

}  // namespace

std::vector<std::byte> pack_ids(std::span<const int32_t> ids, IdType type) {
  std::vector<std::byte> bytes(ids.size() * size_of(type));
  const auto pack = [&]<class T>(T /*zero*/) {
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto id = static_cast<T>(ids[i]);
      std::memcpy(bytes.data() + i * sizeof id, &id, sizeof id);
    }
  };
  std::visit(pack, type);
  return bytes;
}

bool has_llmc_magic(std::span<const std::byte> bytes) { return find_llmc_kind(bytes) != nullptr; }

std::filesystem::path megatron_index_of(const std::filesystem::path& bin) {
  return std::filesystem::path(bin).replace_extension(".idx");
}

TokenFile open_token_file(const DataFile& file) {
  const MappedFile map(file.path);
  if (file.format == FileFormat::llmc) return open_llmc(map);
  return file.format == FileFormat::megatron ? open_megatron(map) : open_raw(map);
}

Vocabulary vocabulary_of(const Tokenizer& tokenizer, int64_t size) {
  std::string tokens;
  for (int64_t id = 0; id < std::min(size, tokenizer.vocab_size()); ++id)
    tokens += fmt::format("{}:{}", tokenizer.token_bytes(id).size(), tokenizer.token_bytes(id));
  return {size, hash_of(as_bytes(tokens))};
}

std::optional<Vocabulary> require_one_tokenizer(const std::vector<DataFile>& files,
                                                const Tokenizer& tokenizer, int64_t vocab_size) {
  const bool known = !tokenizer.is_bytes() || vocab_size <= tokenizer.vocab_size() ||
                     !std::ranges::all_of(files, &DataFile::holds_tokens);
  std::optional<Vocabulary> expected;
  std::string first;
  for (const DataFile& file : files) {
    const std::optional<Vocabulary> own =
        file.format == FileFormat::llmc ? open_token_file(file).vocabulary : std::nullopt;
    if (!own || own == expected) continue;
    WG_REQUIRE(
        !known || own == vocabulary_of(tokenizer, own->size),
        "{}: was made with another tokenizer, of {} ids, than {}; make it again with `widegrad tokenize "
        "--tokenizer`, or give that one as --tokenizer here",
        file.name(), own->size,
        tokenizer.is_bytes() ? "the bytes that are used here" : "the one that is used here");
    WG_REQUIRE(known || !expected, "{} and {} were made with different tokenizers; make both with one", first,
               file.name());
    expected = own;
    first = file.name();
  }
  return expected;
}

std::string checksum_of_ids(const std::vector<TokenFile>& files,
                            const std::function<void(int64_t)>& on_bytes) {
  constexpr size_t kPiece = 16 << 20;
  Checksum sum;
  for (const TokenFile& each : files) {
    for (size_t at = 0; at < each.ids.size(); at += kPiece) {
      const auto piece = each.ids.subspan(at, std::min(kPiece, each.ids.size() - at));
      sum.add(piece);
      each.file.release(piece);
      on_bytes(std::ssize(piece));
    }
    each.file.require_unchanged();
  }
  return sum.hex();
}

std::string shard_header(IdType type, int64_t tokens, const Vocabulary& vocabulary, int64_t part) {
  const LlmcKind& kind = *std::ranges::find(kLlmcKinds, type, &LlmcKind::type);
  const int32_t start[] = {kind.magic, kind.version, static_cast<int32_t>(tokens)};
  std::string header(kShardHeaderBytes, '\0');
  std::memcpy(header.data(), start, sizeof start);
  kShardMark.copy(header.data() + kShardMarkAt, kShardMark.size());
  std::memcpy(header.data() + kShardMarkAt + kShardMark.size(), &vocabulary, sizeof vocabulary);
  std::memcpy(header.data() + kShardPartAt, &part, sizeof part);
  return header;
}

}  // namespace wg::data
