#include <algorithm>
#include <fstream>
#include <numeric>

#include <unistd.h>

#include <widegrad/apps/data/describe.h>
#include <widegrad/apps/data/order.h>
#include <widegrad/apps/data/shard_writer.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/data/token_dataset.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using data::TokenDataset;
using Numbers = std::vector<int64_t>;

Numbers counting(int64_t first, int64_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Numbers all_inputs(const data::Dataset& set) {
  return read_batch(set, counting(0, set.size())).inputs.to_vector<int64_t>();
}
Numbers all_targets(const data::Dataset& set) {
  return read_batch(set, counting(0, set.size())).targets.to_vector<int64_t>();
}

std::shared_ptr<const data::Dataset> stream_of(const std::filesystem::path& path,
                                               const data::TokenOptions& options) {
  return data::Sources::for_evaluation({path}, options, {.packing = data::Packing::stream}).data;
}

/// Every token, decoded.
std::string whole_text(const std::vector<std::filesystem::path>& paths,
                       const data::Tokenizer& tokenizer = {}) {
  const TokenDataset set(paths, {.seq_len = 1, .tokenizer = tokenizer});
  const data::Batch all = read_batch(set, counting(0, set.size()));
  std::vector<int32_t> ids = all.inputs.to_vector<int32_t>();
  ids.push_back(all.targets.to_vector<int32_t>().back());
  return tokenizer.decode(ids);
}

std::string as_utf16(std::u16string_view text) {
  return "\xFF\xFE" + std::string(as_text(std::as_bytes(std::span(text))));
}

/// The pages of files that this process holds, which leaves out a sanitizer's own memory.
int64_t resident_file_bytes() {
  int64_t total = 0, resident = 0, of_files = 0;
  std::ifstream("/proc/self/statm") >> total >> resident >> of_files;
  return of_files * getpagesize();
}

TEST(TokenDataset, TheSameTokensInEveryLayoutGiveTheSameBatches) {
  const ScratchDir dir;
  const Numbers ids = counting('A', 26);
  const std::string text = raw_ids<uint8_t>(ids);
  dir.write("a.txt", text);
  dir.write("a.jsonl",
            fmt::format("{{\"text\":\"{}\"}}\n{{\"text\":\"{}\"}}\n", text.substr(0, 7), text.substr(7)));
  dir.write("llmc16.bin", llmc_shard<uint16_t>(ids));
  dir.write("llmc32", llmc_shard<uint32_t>(ids));
  dir.write("nano.bin", raw_ids<uint16_t>(ids));
  dir.write("m16.bin", raw_ids<uint16_t>(ids));
  dir.write("m16.idx", megatron_index({3, 23}, 8, 2));
  dir.write("m32/x.bin", raw_ids<int32_t>(ids));
  dir.write("m32/x.idx", megatron_index({20, 0, 6}, 4, 4));
  dir.write("m64.bin", raw_ids<int64_t>(ids));
  dir.write("m64.idx", megatron_index({26}, 5, 8));
  dir.write("shards/0.bin", llmc_shard<uint16_t>(counting('A', 3)));
  dir.write("shards/1.bin", llmc_shard<uint16_t>({}));
  dir.write("shards/2.bin", raw_ids<uint16_t>(counting('D', 23)));
  dir.write("shards/input.txt", "the source of the tokens");

  const data::Fingerprint fingerprint = TokenDataset({dir / "a.txt"}, {.seq_len = 4}).fingerprint();
  for (const char* name : {"a.txt", "a.jsonl", "llmc16.bin", "llmc32", "nano.bin", "m16.bin", "m16.idx",
                           "m16", "m32", "m64", "shards"}) {
    const TokenDataset set({dir / name}, {.seq_len = 4});
    EXPECT_EQ(all_inputs(set), counting('A', 24)) << name;
    EXPECT_EQ(all_targets(set), counting('B', 24)) << name;
    EXPECT_EQ(set.fingerprint(), fingerprint) << name;
  }
  EXPECT_EQ(all_targets(TokenDataset::from_text(text, {.seq_len = 4})), counting('B', 24));
  EXPECT_TRUE(refuses([] { TokenDataset::from_text("", {.seq_len = 4}); }, {"the text: is empty"}));
  EXPECT_TRUE(refuses([&] { TokenDataset::from_text(text, {.seq_len = 4, .vocab_size = 66}); },
                      {"the text: token 1 has id 66"}));
  EXPECT_EQ(whole_text({dir / "m16.bin", dir / "m16.idx"}), text);
  EXPECT_NE(TokenDataset({dir.write("b.txt", text.substr(0, 25) + "!")}, {.seq_len = 4}).fingerprint(),
            fingerprint);
  EXPECT_EQ(megatron_index({3, 2}, 8, 2).size(), 82);
}

TEST(TokenDataset, AnEpochOverUnequalShardsVisitsEachWindowOnceOnAnyRanks) {
  const ScratchDir dir;
  dir.write("0.bin", llmc_shard<uint16_t>(counting(0, 101)));
  dir.write("1.bin", llmc_shard<uint16_t>(counting(101, 7)));
  dir.write("2.bin", llmc_shard<uint16_t>(counting(108, 295)));
  const TokenDataset set({dir.path()}, {.seq_len = 8, .vocab_size = 500});
  ASSERT_EQ(set.size(), 50);
  constexpr int64_t kBatch = 10;
  const auto epoch = [&](int64_t ranks, int64_t micro_batch) {
    Numbers inputs;
    for (int64_t part = 0; part < 5 * ranks; ++part) {
      const int64_t end = kBatch * (part + 1) / ranks;
      for (int64_t first = kBatch * part / ranks; first < end; first += micro_batch) {
        const auto batch =
            read_batch(set, data::EpochOrder(50, 3).indices(first, std::min(micro_batch, end - first)));
        for (const int64_t target : batch.targets.to_vector<int64_t>()) inputs.push_back(target - 1);
        const Numbers got = batch.inputs.to_vector<int64_t>();
        EXPECT_TRUE(std::equal(got.rbegin(), got.rend(), inputs.rbegin()));
      }
    }
    return inputs;
  };
  Numbers seen = epoch(1, 10);
  EXPECT_EQ(epoch(2, 3), seen);
  EXPECT_EQ(epoch(3, 1), seen);
  EXPECT_NE(seen, counting(0, 400));
  std::ranges::sort(seen);
  EXPECT_EQ(seen, counting(0, 400));
}

TEST(TokenDataset, HoldsOutTheLastTenthOrTheFilesNamed) {
  const ScratchDir dir;
  const auto train = dir.write("train.bin", raw_ids<uint16_t>(counting(0, 200)));
  const data::TokenSplit tenth = TokenDataset::split({train}, {}, {.seq_len = 4});
  EXPECT_EQ(all_targets(tenth.train), counting(1, 176));
  EXPECT_EQ(all_inputs(tenth.validation), counting(180, 16));

  const auto val = dir.write("val.bin", raw_ids<uint16_t>(counting(200, 9)));
  const data::TokenSplit named = TokenDataset::split({dir.path()}, {val}, {.seq_len = 4});
  EXPECT_EQ(all_inputs(named.train), counting(0, 196));
  EXPECT_EQ(all_inputs(named.validation), counting(200, 8));
  const auto tiny = dir.write("tiny.bin", raw_ids<uint16_t>(counting(0, 19)));
  EXPECT_TRUE(refuses([&] { TokenDataset::split({tiny}, {}, {.seq_len = 4}); }, {"tiny.bin", "too small"}));
  EXPECT_TRUE(refuses([&] { TokenDataset({val}, {.seq_len = 9}); }, {"val.bin", "9 tokens", "--seq-len"}));
}

TEST(TokenDataset, TheLossCoversCompletionsOnly) {
  const ScratchDir dir;
  const auto path = dir.write("chat.jsonl", R"({"prompt":"ab","completion":"C"}
      {"prompt":"defghi","completion":"J"}
      {"text":"KL","prompt":"not a pair"})");
  const auto stream = stream_of(
      path,
      {.seq_len = 3, .tokenizer = data::Tokenizer::load(dir.write("tokenizer.json", tokenizer_json()))});
  const data::Dataset& set = *stream;
  EXPECT_EQ(all_inputs(set), (Numbers{'a', 'b', 'C', 256, 'd', 'e', 'f', 'g', 'h', 'i', 'J', 256}));
  EXPECT_EQ(all_targets(set), (Numbers{-100, 'C', 256, -100, -100, -100, -100, -100, -100, 'J', 256, 'K'}));
  EXPECT_EQ((Numbers{set.target_count(0), set.target_count(1), set.target_count(2), set.target_count(3)}),
            (Numbers{2, 0, 0, 3}));
}

TEST(TokenDataset, ReadsFilesAsPeopleSaveThem) {
  const ScratchDir dir;
  const auto tokenizer = data::Tokenizer::load(dir.write("tokenizer.json", tokenizer_json()));
  for (const std::string& bytes : {std::string("{\"text\":\"é\\r\\n\"}\n{\"text\":\" b\"}\n"),
                                   std::string("\xEF\xBB\xBF{\"text\":\"\\u00e9\\r\\n\"}\r\n\r\n "
                                               "\t\r\n{\"text\":\"\"}\r\n{\"id\":1,\"text\":\" b\"}"),
                                   std::string("{\"text\":\"é\\r\\n\"}\r{\"text\":\" b\"}\r"),
                                   as_utf16(u"{\"text\":\"é\\r\\n\"}\r\n{\"text\":\" b\"}\r\n")}) {
    EXPECT_EQ(whole_text({dir.write("my données.JSONL", bytes)}, tokenizer),
              "é\r\n<|endoftext|> b<|endoftext|>");
  }
  dir.write("texts/a.txt", as_utf16(u"é\r\n"));
  dir.write("texts/b/deep.md", "\xEF\xBB\xBF b");
  for (const char* hidden : {"texts/.git/config", "texts/.hidden"}) dir.write(hidden, "no");
  dir.write("texts/info.json", R"({"version": 1})");
  dir.write("texts/cache.arrow", std::string("\xFF\xFF\xFF\xFF\0", 5));
  dir.write("texts/empty.txt", "");
  dir.write("texts/image.png", std::string("\x89PNG\0", 5));
  std::filesystem::create_directory_symlink(".", dir / "texts/loop");
  EXPECT_EQ(whole_text({dir / "texts"}, tokenizer), "é\r\n<|endoftext|> b");
  EXPECT_EQ(whole_text({dir / "texts"}), "é\r\n b");

  const auto latin1 = dir.write("latin1.txt", "one\ncaf\xE9!");
  EXPECT_EQ(all_targets(TokenDataset({latin1}, {.seq_len = 1})),
            (Numbers{'n', 'e', '\n', 'c', 'a', 'f', 0xE9, '!'}));
  EXPECT_TRUE(refuses([&] { whole_text({latin1}, tokenizer); }, {"latin1.txt", "line 2", "UTF-8"}));
}

TEST(TokenDataset, LongFilesKeepTheirOrderPromptsAndLineNumbers) {
  const ScratchDir dir;
  const auto tokenizer = data::Tokenizer::load(dir.write("tokenizer.json", tokenizer_json({{"Ġ", "1"}})));
  std::string text, records;
  for (int i = 0; i < 100000; ++i) text += fmt::format(" {}é", i);
  const std::vector<int32_t> ids = tokenizer.encode(text);
  EXPECT_TRUE(tokenizer.decode(ids) == text);
  const TokenDataset whole({dir.write("long.txt", text)},
                           {.seq_len = std::ssize(ids) - 1, .tokenizer = tokenizer});
  EXPECT_TRUE(all_inputs(whole) == Numbers(ids.begin(), ids.end() - 1));

  Numbers targets;
  for (int i = 0; i < 20000; ++i) {
    records += fmt::format("{{\"prompt\":\"pp\",\"completion\":\"{}\"}}\r\n", i % 7);
    targets.insert(targets.end(), {-100, -100, '0' + i % 7, 257});
  }
  const auto pairs = stream_of(dir.write("long.jsonl", records), {.seq_len = 79998, .tokenizer = tokenizer});
  EXPECT_TRUE(all_targets(*pairs) == Numbers(targets.begin() + 1, targets.end() - 1));
  EXPECT_TRUE(refuses([&] { whole_text({dir.write("bad.jsonl", records + "{\"text\":")}); },
                      {"bad.jsonl: line 20001"}));
}

TEST(TokenDataset, RefusesBadFilesByName) {
  const ScratchDir dir;
  const std::string shard = llmc_shard<uint16_t>(counting(0, 10));
  const std::vector<std::string> cases[] = {
      {"a.txt", "", "is empty"},
      {"a.txt", "\xEF\xBB\xBF", "is empty"},
      {"a.txt.gz", std::string("\x1F\x8B\x08\0", 4), "gzip"},
      {"a.bin", std::string("\x1F\x8B\x08\0", 4), "gzip"},
      {"a.arrow", std::string("ARROW1\0\0", 8), "binary"},
      {"a.dat", std::string("\1\0\0\2", 4), "no known format"},
      {"a.jsonl", "{\"text\":\"a\"}\n\n{\"messages\":[]}", "line 3", "\"messages\""},
      {"a.jsonl", R"({"text":5})", R"(line 1: "text" must be a string)"},
      {"a.jsonl", R"({"prompt":"a","completion":null})", "\"completion\" (null)"},
      {"a.jsonl", R"({"text":"a","prompt":"b","completion":"c"})", "choose with --text-field"},
      {"a.bin", shard.substr(0, 1030), "truncated", "10 tokens"},
      {"a.bin", shard.substr(0, 100), "truncated"},
      {"a.bin", shard + "xx", "too long"},
      {"a.bin", raw_ids<int32_t>({20240520, 2}) + shard.substr(8), "version 2"},
      {"a.bin", "\x01\x34\xD8\x88" + shard.substr(4), "big-endian"},
      {"a.bin", raw_ids<int32_t>({20240326, 3}), "GPT-2 weights"},
      {"a.bin", "abc", "truncated"},
      {"a.bin", std::string(200, 'x'), "holds text"},
      {"a.bin", raw_ids<int32_t>(counting(0, 100)), "32-bit"},
      {"a.bin", llmc_shard<uint16_t>({1, 2, 256, 3}), "token 2 (byte 1028) has id 256", "vocabulary of 256"},
      {"a.bin", llmc_shard<uint32_t>({1, 4294967295}), "has id 4294967295"}};
  for (const auto& bad : cases) {
    std::vector<std::string> fragments(bad.begin() + 2, bad.end());
    fragments.push_back(bad[0]);
    EXPECT_TRUE(refuses([&] { whole_text({dir.write(bad[0], bad[1])}); }, fragments)) << bad[2];
  }
  EXPECT_TRUE(refuses([&] { whole_text({dir / "absent"}); }, {"absent", "no such file"}));
  EXPECT_TRUE(refuses([&] { whole_text({ScratchDir().path()}); }, {"has no text"}));
  EXPECT_TRUE(refuses([&] { TokenDataset({dir.write("z.txt", "ABz")}, {.seq_len = 1, .vocab_size = 100}); },
                      {"z.txt: token 2 has id 122"}));
}

TEST(TokenDataset, RefusesABadMegatronPairByName) {
  const ScratchDir dir;
  const auto bin = dir.write("m.bin", raw_ids<int16_t>({1, 2, 3, 4, -5}));
  const std::string good = megatron_index({3, 2}, 3, 2);
  const auto edited = [&](size_t at, char byte) { return std::string(good).replace(at, 1, 1, byte); };
  const std::pair<std::string, std::string> cases[] = {{good, "m.bin: token 4 (byte 8) has id -5"},
                                                       {edited(0, 'X'), "m.idx: is not a Megatron index"},
                                                       {edited(9, 2), "version 2"},
                                                       {edited(17, 7), "dtype code 7"},
                                                       {edited(25, 0x7F), "m.idx: is truncated"},
                                                       {edited(50, 4), "sequence 1 does not follow"},
                                                       {good.substr(0, 81), "m.idx: is truncated"},
                                                       {good + "xx", "multimodal"},
                                                       {megatron_index({3, 3}, 3, 2), "m.bin: is truncated"}};
  for (const auto& bad : cases) {
    dir.write("m.idx", bad.first);
    EXPECT_TRUE(refuses([&] { whole_text({bin}); }, {bad.second})) << bad.second;
  }
}

TEST(TokenDataset, TenBillionTokensTakeNoMemory) {
  const ScratchDir dir;
  constexpr int64_t kTokens = 10'000'000'000;
  const auto path = dir.write("train.bin", "");
  std::filesystem::resize_file(path, 2 * kTokens);
  const auto put = [&](int64_t first, const Numbers& ids) {
    std::fstream(path, std::ios::in | std::ios::out).seekp(2 * first) << raw_ids<uint16_t>(ids);
  };
  put(kTokens - 16, counting(1, 16));
  put(5'000'100'000, {999});

  const int64_t before = resident_file_bytes();
  const TokenDataset set({path}, {.seq_len = 8});
  ASSERT_EQ(set.size(), kTokens / 8 - 1);
  EXPECT_EQ(read_batch(set, Numbers{set.size() - 1}).targets.to_vector<int64_t>(), counting(2, 8));
  // Each window is in a page of its own, so keeping them would take 20 MB.
  for (int64_t i = 0; i < 5000; ++i) read_batch(set, Numbers{i * 256});
  EXPECT_LT(resident_file_bytes() - before, 8'000'000);
  EXPECT_TRUE(refuses([&] { read_batch(set, Numbers{5'000'100'000 / 8}); },
                      {"token 5000100000 (byte 10000200000) has id 999"}));
}

TEST(TokenDataset, NoticesDataThatChangesUnderIt) {
  const ScratchDir dir;
  const auto path = dir.write("train.bin", llmc_shard<uint16_t>(Numbers(100000, 7)));
  std::filesystem::last_write_time(path, last_write_time(path) - std::chrono::hours(1));
  const TokenDataset set({path}, {.seq_len = 8});
  std::fstream(path, std::ios::in | std::ios::out).seekp(1024) << 'x';
  EXPECT_TRUE(refuses([&] { read_batch(set, Numbers{0}); }, {"train.bin", "changed while in use"}));
  std::filesystem::resize_file(path, 0);
  EXPECT_TRUE(refuses([&] { read_batch(set, Numbers{10000}); }, {"train.bin", "to 0 bytes"}));
}

TEST(ShardWriter, WritesLlmcShardsAndReplacesNothingElse) {
  const ScratchDir dir;
  const auto without_mark = [&](const char* name) {
    return read_file(dir / name).replace(512, 32, 32, '\0');
  };
  data::ShardWriter narrow(dir / "out.bin", {65536, 7}, 3);
  narrow.write(std::vector<int32_t>{1, 2});
  narrow.write(std::vector<int32_t>{3, 4, 5, 65535});
  EXPECT_EQ(narrow.finish(), (std::vector{dir / "out.bin", dir / "out_000001.bin"}));
  EXPECT_EQ(without_mark("out.bin"), llmc_shard<uint16_t>({1, 2, 3}));
  EXPECT_EQ(without_mark("out_000001.bin"), llmc_shard<uint16_t>({4, 5, 65535}));

  data::ShardWriter(dir / "out_202401.bin", {256, 7}).finish();
  data::ShardWriter wide(dir / "out.bin", {65537, 7});
  wide.write(std::vector<int32_t>{65536});
  wide.finish();
  EXPECT_EQ(without_mark("out.bin"), llmc_shard<uint32_t>({65536}));
  EXPECT_FALSE(exists(dir / "out_000001.bin"));
  EXPECT_TRUE(exists(dir / "out_202401.bin"));
  dir.write("out_000001.bin", llmc_shard<uint16_t>({1}));
  EXPECT_TRUE(refuses(
      [&] {
        data::ShardWriter(dir / "out.bin", {256, 7});
      },
      {"out_000001.bin", "remove it"}));
  EXPECT_TRUE(refuses(
      [&] {
        data::ShardWriter(dir.write("notes.txt", "mine"), {256, 7});
      },
      {"notes.txt", "not an llm.c shard"}));
}

TEST(DescribeData, CountsAndDecodesASample) {
  const ScratchDir dir;
  EXPECT_EQ(to_json(data::describe_data(dir.write("a.jsonl", R"({"prompt":"a","completion":"\n"})"))),
            R"({"format":"JSON Lines","files":1,"bytes":32,"tokens":2,"prompt_tokens":1,"documents":1,)"
            R"("first_ids":[97,10],"sample":"a\n","scored":["a«\n»"],"first_scored":[0,1]})");
  const data::DataDescription shard =
      data::describe_data(dir.write("a.bin", llmc_shard<uint32_t>({128000, 5})));
  EXPECT_EQ(shard.format, "llm.c shard, uint32");
  EXPECT_EQ(shard.sample, std::nullopt);
  EXPECT_NE(to_string(shard).find("128000 5"), std::string::npos);
}

TEST(ShardWriter, ChangesNothingUnlessItFinishes) {
  const ScratchDir dir;
  const std::string old = llmc_shard<uint16_t>({9});
  dir.write("out.bin", old);
  data::ShardWriter(dir / "out.bin", {256, 7}, 2).write(std::vector<int32_t>{1, 2, 3, 4, 5});
  EXPECT_EQ(read_file(dir / "out.bin"), old);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir.path()), {}), 1);
}

TEST(TokenDataset, AReadmeIsNoData) {
  const ScratchDir dir;
  for (const char* name : {"json/README.md", "lines/README.md", "prose/README.md", "prose/a.txt"})
    dir.write(name, "hi");
  for (const char* name : {"json/a.json", "lines/a.jsonl"}) dir.write(name, R"({"text": "data"})");
  EXPECT_EQ(whole_text({dir / "json"}).find("hi"), std::string::npos);
  EXPECT_EQ(whole_text({dir / "lines"}).find("hi"), std::string::npos);
  EXPECT_EQ(whole_text({dir / "prose"}), "hi");
}

TEST(TokenDataset, DoesNotTrainOnAValidationFile) {
  const ScratchDir dir;
  const auto train = dir.write("train.txt", "abcdef"), val = dir.write("val.txt", "uvwxyz");
  const CapturedLog log;
  TokenDataset::split({train}, {val}, {.seq_len = 2});
  EXPECT_EQ(log.count("validation data"), 0);
  EXPECT_EQ(TokenDataset::split({train, val}, {val}, {.seq_len = 2}).train.tokens(), 6);
  EXPECT_EQ(log.count("val.txt: is validation data, so it is not trained on"), 1);
}

TEST(TokenDataset, ALongFileIsReadInBlocksWithoutChangingItsTextOrItsLineNumbers) {
  const ScratchDir dir;
  const auto tokenizer = data::Tokenizer::load(dir.write("tokenizer.json", tokenizer_json({{"a", "a"}})));
  std::string text = "b" + std::string(300'001, 'a');
  std::u16string wide(text.begin(), text.end());
  for (int i = 0; i < 40'000; ++i) {
    text += "\n😀 <|endoftext|>";
    wide += u"\n😀 <|endoftext|>";
  }
  const std::vector<int32_t> ids = tokenizer.encode(text);
  for (const std::string& bytes : {text, as_utf16(wide)}) {
    const TokenDataset set({dir.write("a.txt", bytes)},
                           {.seq_len = std::ssize(ids) - 1, .tokenizer = tokenizer});
    EXPECT_TRUE(all_inputs(set) == Numbers(ids.begin(), ids.end() - 1));
  }
  EXPECT_TRUE(refuses([&] { whole_text({dir.write("a.txt", text + "\xFF")}, tokenizer); },
                      {"line 40001", fmt::format("byte {}", text.size())}));
}

TEST(TokenDataset, ALinePastTheLimitIsRefusedBeforeItsEnd) {
  const ScratchDir dir;
  const auto path = dir.write("a.jsonl", R"({"text": ")");
  std::filesystem::resize_file(path, int64_t{1} << 34);
  EXPECT_TRUE(refuses([&] { data::TextEncoder({}).encode(data::find_data_files({path}), {}); },
                      {"a.jsonl", "limit"}));
}

}  // namespace
}  // namespace wg::testing
