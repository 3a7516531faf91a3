// Makes small token files and tokenizers for the tests and the fuzzers, without the library's own writers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace wg::testing {

template <class T>
std::string raw_ids(const std::vector<int64_t>& ids) {
  std::string bytes;
  for (const int64_t id : ids) bytes.append(reinterpret_cast<const char*>(&id), sizeof(T));
  return bytes;
}

template <class T>
std::string llmc_shard(const std::vector<int64_t>& ids) {
  std::string header =
      raw_ids<int32_t>({sizeof(T) == 2 ? 20240520 : 20240801, sizeof(T) == 2 ? 1 : 7, std::ssize(ids)});
  header.resize(1024);
  return header + raw_ids<T>(ids);
}

/// The .idx for documents of one sequence each.
inline std::string megatron_index(const std::vector<int64_t>& lengths, int dtype_code, int width) {
  std::vector<int64_t> pointers, boundaries = {0};
  int64_t offset = 0;
  for (const int64_t length : lengths) {
    pointers.push_back(offset);
    offset += length * width;
    boundaries.push_back(std::ssize(pointers));
  }
  return std::string("MMIDIDX\0\0", 9) + raw_ids<int64_t>({1}) + raw_ids<uint8_t>({dtype_code}) +
         raw_ids<int64_t>({std::ssize(lengths), std::ssize(boundaries)}) + raw_ids<int32_t>(lengths) +
         raw_ids<int64_t>(pointers) + raw_ids<int64_t>(boundaries);
}

inline const std::string kGpt2Splitter = R"({"type":"ByteLevel","add_prefix_space":false})";
inline const std::string kSmolLmSplitter =
    R"({"type":"Sequence","pretokenizers":[{"type":"Digits","individual_digits":true},)" + kGpt2Splitter +
    "]}";

/// Llama 3's pre-tokenizer, or Qwen2's, which takes digits one by one.
inline std::string llama_splitter(bool qwen2 = false) {
  return std::string(
             R"({"type":"Sequence","pretokenizers":[{"type":"Split","behavior":"Isolated","pattern":{"Regex":)"
             R"("(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N})") +
         (qwen2 ? "" : "{1,3}") +
         R"(| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},)"
         R"({"type":"ByteLevel","add_prefix_space":false,"use_regex":false}]})";
}

/// A tokenizer.json whose ids 0 to 255 are the bytes. Merge i makes id 256 + i, and then come <|endoftext|>
/// and <mask>, which swallows the white space on both sides. Ġ spells a space and Ċ a newline.
inline std::string tokenizer_json(const std::vector<std::pair<std::string, std::string>>& merges = {},
                                  const std::string& splitter = kGpt2Splitter,
                                  const std::string& normalizer = "null") {
  std::vector<std::string> vocab, pairs;
  for (int byte = 0, next = 256; byte < 256; ++byte) {
    const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte <= 172) || byte >= 174;
    vocab.push_back(fmt::format(R"("\u{:04x}":{})", printable ? byte : next++, byte));
  }
  for (const auto& [left, right] : merges) {
    vocab.push_back(fmt::format(R"("{}{}":{})", left, right, vocab.size()));
    pairs.push_back(fmt::format(R"(["{}","{}"])", left, right));
  }
  return fmt::format(
      R"({{"added_tokens":[{{"id":{},"content":"<|endoftext|>","special":true}},)"
      R"({{"id":{},"content":"<mask>","lstrip":true,"rstrip":true,"normalized":true}}],)"
      R"("normalizer":{},"pre_tokenizer":{},"model":{{"type":"BPE","merges":[{}],"vocab":{{{}}}}}}})",
      vocab.size(), vocab.size() + 1, normalizer, splitter, fmt::join(pairs, ","), fmt::join(vocab, ","));
}

/// How Llama 2, Mistral and Gemma mark spaces.
inline const std::string kLegacySpaces =
    R"("normalizer":{"type":"Sequence","normalizers":[{"type":"Prepend","prepend":"▁"},)"
    R"({"type":"Replace","pattern":{"String":" "},"content":"▁"}]})";
inline const std::string kMetaspace =
    R"("pre_tokenizer":{"type":"Metaspace","replacement":"▁","prepend_scheme":"first","split":false})";
inline const std::string kReplacedSpaces =
    R"("normalizer":{"type":"Replace","pattern":{"String":" "},"content":"▁"})";

/// A SentencePiece-style tokenizer.json in one of those styles. Of the bytes, it has only those of "é".
inline std::string sentencepiece_json(const std::string& spaces) {
  return "{" + spaces + R"(,"added_tokens":[{"id":1,"content":"<s>","special":true},
      {"id":2,"content":"</s>","special":true}],
    "model":{"type":"BPE","byte_fallback":true,"fuse_unk":true,"unk_token":"<unk>","merges":["▁ a","b ▁","b▁ b"],
      "vocab":{"<unk>":0,"<s>":1,"</s>":2,"<0xC3>":3,"<0xA9>":4,"▁":5,"a":6,"b":7,"▁a":8,"b▁":9,"b▁b":10}}})";
}

}  // namespace wg::testing
