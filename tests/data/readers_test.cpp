#include <archive.h>
#include <archive_entry.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <widegrad/apps/data/describe.h>
#include <widegrad/apps/data/text_files.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using data::ReadOptions;

/// The documents' bytes, with | between each two and each prompt in <>.
std::string documents_in(const std::vector<data::DataFile>& files, const ReadOptions& options = {}) {
  std::string all;
  data::TextEncoder({}, options).encode(files, [&](const data::DataFile&, data::TextChunk& chunk) {
    std::vector<std::string> tokens;
    for (const int32_t id : chunk.ids) tokens.emplace_back(1, static_cast<char>(id));
    for (const data::TokenRange prompt : chunk.prompts) {
      tokens.at(prompt.begin).insert(0, "<");
      tokens.at(prompt.end - 1) += ">";
    }
    for (const data::TokenRange record : chunk.records) tokens.at(record.begin).insert(0, "|");
    if (chunk.records.empty() && chunk.documents > 0) all += "|";
    for (const std::string& token : tokens) all += token;
  });
  return all.erase(0, 1);
}

std::string documents_at(const std::filesystem::path& path, const ReadOptions& options = {},
                         data::Split split = data::Split::train) {
  return documents_in(data::find_data_files({path}, {}, options, split), options);
}

std::string documents_of(const std::string& name, std::string_view bytes, const ReadOptions& options = {}) {
  return documents_at(ScratchDir().write(name, bytes), options);
}

/// `bytes` has to fit in a pipe's buffer.
std::string piped_documents(std::string_view bytes) {
  int ends[2] = {};
  EXPECT_EQ(pipe(ends), 0);
  const Descriptor output(ends[0]);
  EXPECT_EQ(write(Descriptor(ends[1]).descriptor(), bytes.data(), bytes.size()), std::ssize(bytes));
  return documents_in({{.path = output.path(), .piped = true}});
}

constexpr const char* kPackers[] = {"gzip", "zstd", "xz", "bzip2"};

std::string packed(std::string_view bytes, const char* packer) {
  std::string out(bytes.size() + 1000, '\0');
  size_t size = 0;
  archive* writer = archive_write_new();
  archive_write_add_filter_by_name(writer, packer);
  archive_write_set_format_raw(writer);
  archive_write_open_memory(writer, out.data(), out.size(), &size);
  archive_entry* entry = archive_entry_new();
  archive_entry_set_filetype(entry, AE_IFREG);
  archive_write_header(writer, entry);
  archive_write_data(writer, bytes.data(), bytes.size());
  archive_entry_free(entry);
  EXPECT_EQ(archive_write_free(writer), ARCHIVE_OK);
  return out.substr(0, size);
}

/// The file `name` with `bytes` is refused with its name and each of `words`.
void expect_refusal(const std::string& name, const std::string& bytes, std::vector<std::string> words,
                    const ReadOptions& options = {}) {
  words.push_back(name);
  EXPECT_TRUE(refuses([&] { documents_of(name, bytes, options); }, words)) << bytes.substr(0, 80);
}

const std::string kThreeDocuments = "<Say \"hi\", twice>hi\nhi é😀|<a;b\tc> x |<007>NULL";
const std::string kThreeLines = R"({"prompt":"Say \"hi\", twice","completion":"hi\nhi \u00e9\ud83d\ude00"}
{"completion":" x ","prompt":"a;b\tc"}
{"prompt":"007","completion":"NULL"}
)";
const std::string kThreeObjects[] = {
    "{\n  \"prompt\": \"Say \\\"hi\\\", twice\",\n  \"completion\": \"hi\\nhi é😀\"\n}",
    R"({"prompt": "a;b\tc", "completion": " x ", "more": [{"prompt": "no"}]})",
    "{\r\n\"Prompt\": \"007\", \"COMPLETION\": \"NULL\"}"};
const std::string kThreeRows =
    "prompt,completion\n\"Say \"\"hi\"\", twice\",\"hi\nhi é😀\"\na;b\tc, x \n007,NULL\n";

/// Named or not, packed in one member or in two, and through a pipe.
void expect_the_three_documents(const std::string& extension, const std::string& bytes) {
  SCOPED_TRACE(bytes.substr(0, 100));
  EXPECT_EQ(documents_of("a" + extension, bytes), kThreeDocuments);
  EXPECT_EQ(documents_of("part-00000", bytes), kThreeDocuments);
  EXPECT_EQ(piped_documents(bytes), kThreeDocuments);
  for (const char* packer : kPackers) {
    const std::string members = packed(bytes.substr(0, 30), packer) + packed(bytes.substr(30), packer);
    EXPECT_EQ(documents_of("a" + extension + ".gz", packed(bytes, packer)), kThreeDocuments) << packer;
    EXPECT_EQ(piped_documents(members), kThreeDocuments) << packer;
  }
}

TEST(Readers, JsonGivesTheSameDocumentsInEveryLayout) {
  for (const char* extension : {".jsonl", ".jsonlines", ".jl", ".json"})
    expect_the_three_documents(extension, kThreeLines);
  expect_the_three_documents(".json", fmt::format("[\n{}\n]", fmt::join(kThreeObjects, ",\n")));
  expect_the_three_documents(".jsonl", fmt::format("\uFEFF{}", fmt::join(kThreeObjects, "\n\n\uFEFF")));
  EXPECT_EQ(data::describe_data(ScratchDir().write("a.gz", packed(kThreeLines, "gzip")), {}, {}).format,
            "JSON Lines, gzip");
}

TEST(Readers, RecordsThatSpanBlocksKeepTheirTextAndLines) {
  std::string array = "[", expected;
  for (int i = 0; i < 6000; ++i) {
    const std::string text(i == 3000 ? 300'000 : i % 23, 'x');
    array += fmt::format("{{\"half\":\"\\ud83d\",\"n\":-1.5e3,\"text\":\"{}\\ud83d\\ude00\"}},\r\n", text);
    expected += (i > 0 ? "|" : "") + text + "😀";
  }
  EXPECT_TRUE(documents_of("a.json", array + "]") == expected);
  expect_refusal("a.json", array + "{\"text\": 1}]", {"line 6001", "must be a string"});
}

TEST(Readers, KeysThatAreNotUsedNeverStopAFile) {
  const std::string deep = std::string(5000, '[') + std::string(5000, ']');
  for (const std::string value : {"NaN", "-Infinity", "1e999", R"("\ud83d")", R"("\ude00\\ud83d\ud83d\n")",
                                  "\"caf\xE9\"", R"(1,"other":2)", deep.c_str()}) {
    EXPECT_EQ(documents_of("a.jsonl", R"({"other":)" + value + R"(,"text":"\\ud83d\ud83d\ude00"})"),
              "\\ud83d😀");
  }
}

TEST(Readers, ARefusalNamesTheKeysAndTheFlagsThatUseThem) {
  const std::string alpaca = R"([{"instruction":"Add","input":"","output":"What?"},
                                 {"instruction":"Add","input":"1, 2","output":"3"}])";
  expect_refusal("a.json", alpaca, {"--chat-format", "--prompt-field instruction --completion-field output"});
  expect_refusal("a.jsonl", R"({"question":"a","answer":"b"})",
                 {R"("question", "answer")", "--prompt-field question --completion-field answer"});
  expect_refusal("a.jsonl", R"({"id":1,"content":"a"})", {"\"id\" (a number", "--text-field content"});
  expect_refusal("a.jsonl", R"({"it's $x":"a"})", {R"(--text-field 'it'\''s $x')"});
  expect_refusal("a.jsonl", R"({"text":"a"})", {"needs \"body\""}, {.text_field = "body"});
  expect_refusal("a.jsonl", R"({"text":"a","text":"b"})", {"twice"});
  expect_refusal("a.jsonl", R"({"text":"a\ud83d"})", {"surrogate", "--skip-bad-records"});
  expect_refusal("a.jsonl", R"({"text":"a","prompt":"b","completion":"c"})", {"--text-field text"});
  expect_refusal("a.json", R"([{"text":"a"},)", {"cut short"}, {.skip_bad_records = true});
  expect_refusal("a.json", R"([{"text":"a"} {"text":"b"}])", {"comma"});

  const CapturedLog log;
  EXPECT_EQ(documents_of("a.json", alpaca, {.prompt_field = "instruction", .completion_field = "output"}),
            "<Add>What?|<Add>3");
  EXPECT_EQ(log.count("line 2 has text in \"input\", which is left out"), 1);
}

TEST(Readers, SkippingCountsAndLocatesBadRecords) {
  const ReadOptions skip = {.skip_bad_records = true};
  const std::string lines =
      "{\"text\":\"a\"}\n{\"text\":null}\n{\"text\":\n{\"text\":\"b\"}\n[1\n{\"text\":\"c";
  const CapturedLog log;
  EXPECT_EQ(documents_of("a.jsonl", lines, skip), "a|b");
  EXPECT_EQ(log.count("skipped 4 of 6 records, at lines 2, 3, 5, 6"), 1);
  EXPECT_EQ(documents_of("a.json",
                         "{\n \"x\": oops,\n \"y\":\n  {\"text\":\"inner\"}\n}\n{\n \"text\":\"a\"\n}", skip),
            "a");
  expect_refusal("a.jsonl", lines, {"line 2", "\"text\" (null)"});
  expect_refusal("a.jsonl", R"({"content":"a"})", {"no record that can be used", "--text-field content"},
                 skip);
}

TEST(Readers, DamagedArchivesAreRefused) {
  std::string text;
  for (int i = 0; i < 300; ++i) text += fmt::format("{} ", i * 7919);
  for (const char* packer : kPackers) {
    SCOPED_TRACE(packer);
    const std::string whole = packed(text, packer);
    EXPECT_EQ(documents_of("a.txt.z", whole), text);
    for (const std::string& bad : {whole.substr(0, whole.size() / 2), whole.substr(0, whole.size() - 1),
                                   whole + whole.substr(0, 3), whole + "stray"}) {
      expect_refusal("a.txt.z", bad, {"cannot be unpacked"});
    }
  }
  std::string gzip = packed(text, "gzip");
  gzip[gzip.size() - 6] ^= 1;  // in the checksum
  expect_refusal("a.gz", gzip, {"incorrect data check"});
  expect_refusal("a.jsonl.gz", packed("{garbled" + std::string(1 << 20, '\n'), "gzip") + gzip, {"damaged"});
}

TEST(Readers, ARecordPastTheLimitIsRefusedBeforeItsEnd) {
  std::string bytes = packed(R"({"text": ")", "zstd");
  const std::string megabyte = packed(std::string(1 << 20, 'a'), "zstd");
  for (int i = 0; i < 10'000; ++i) bytes += megabyte;
  expect_refusal("a.jsonl.zst", bytes, {"line 1", "100,000,000 bytes, the limit"});
}

TEST(Readers, RecordsAreNeverTakenForTextInSilence) {
  expect_refusal("a.txt", kThreeLines, {"--format jsonl", "--format text"});
  expect_refusal("a.txt", kThreeRows, {"--format csv", "--format text"});
  expect_refusal("export", "# made today\n" + kThreeLines, {"line 1", "--format text"});
  EXPECT_EQ(documents_of("a.txt", kThreeLines, {.format = "jsonl"}), kThreeDocuments);
  EXPECT_EQ(documents_of("a.csv", kThreeRows, {.format = "text"}), kThreeRows);
  for (const char* prose : {"[1] A note\n[2] Another", "{braces}", "Ink, text, and more\nOne, two",
                            "BZh is a name", "PAR1 too", "x"}) {
    EXPECT_EQ(documents_of("a.txt", prose), prose);
  }
}

TEST(Readers, AFolderGivesItsDataAlone) {
  const ScratchDir dir;
  for (const std::string folder : {"set/", "book/"}) {
    dir.write(folder + "README.md", "R");
    dir.write(folder + "load.py", "P");
    dir.write(folder + "dataset_info.json", "{\n\"version\": 1\n}");
  }
  dir.write("set/train.jsonl", R"({"text":"a"})");
  dir.write("set/more.json", R"([{"text":"b"}])");
  dir.write("book/input.txt", "once");
  const CapturedLog log;
  EXPECT_EQ(documents_at(dir / "set"), "b|a");
  EXPECT_EQ(documents_at(dir / "book"), "once");
  EXPECT_EQ(log.count("such as README.md, load.py, dataset_info.json"), 2);

  dir.write("set/notes.txt", "N");
  EXPECT_TRUE(refuses([&] { documents_at(dir / "set"); }, {"more.json", "notes.txt", "name the files"}));
  for (const char* name : {"a.py", "b.py", "c.py", "d.py", "e.py"})
    dir.write(std::string("book/") + name, "P");
  EXPECT_TRUE(refuses([&] { documents_at(dir / "book"); }, {"6 scripts", "--format text"}));
  dir.write("saved/README.md", "R");
  dir.write("saved/data.arrow", std::string("\xFF\xFF\xFF\xFF\0", 5));
  EXPECT_TRUE(refuses([&] { documents_at(dir / "saved"); }, {"data.arrow", "no known format"}));
}

TEST(Readers, AFolderOfSplitsGivesOne) {
  const ScratchDir dir;
  dir.write("data/train-00000-of-00002.jsonl", R"({"text":"a"})");
  dir.write("data/train-00001-of-00002.jsonl", R"({"text":"b"})");
  dir.write("data/test-00000-of-00001.jsonl", R"({"text":"T"})");
  const CapturedLog log;
  EXPECT_EQ(documents_at(dir.path()), "a|b");
  EXPECT_EQ(log.count("holds the splits test, train; using train"), 1);
  EXPECT_EQ(documents_at(dir.path(), {}, data::Split::validation), "T");
  dir.write("validation/0.jsonl", R"({"text":"V"})");
  EXPECT_EQ(documents_at(dir.path(), {}, data::Split::validation), "V");
}

TEST(Readers, NoFolderMixesItsSplitsOrCopiesInSilence) {
  const auto folder = [](const std::map<std::string, std::string>& files,
                         data::Split split = data::Split::train) {
    const ScratchDir dir;
    for (const auto& [name, text] : files) dir.write(name, text);
    return documents_at(dir.path(), {}, split);
  };
  const std::map<std::string, std::string> stories = {
      {"train/a.txt", "a"}, {"train/the-test.txt", "b"}, {"val/the-night-train.txt", "V"}};
  EXPECT_EQ(folder(stories), "a|b");
  EXPECT_EQ(folder(stories, data::Split::validation), "V");
  EXPECT_EQ(folder({{"training-data/train.txt", "a"}, {"training-data/val.txt", "V"}}), "a");
  EXPECT_EQ(folder({{"train.txt", "a"}, {"valid.txt", "V"}, {"words.txt", "b"}}), "a|b");
  EXPECT_EQ(folder({{"a.txt", "a"}, {"the-test.txt", "b"}, {"the-train.txt", "c"}}), "a|b|c");

  const std::string record = R"({"text":"a"})";
  const CapturedLog log;
  EXPECT_EQ(folder({{"data.jsonl", record}, {"test.jsonl", record}}), "a");
  EXPECT_EQ(log.count("leaving out the rest, such as test.jsonl"), 1);
  EXPECT_EQ(folder({{"main.txt", "a"}, {"test/main.txt", "b"}}), "a|b");
  EXPECT_EQ(log.count("test/main.txt: is named as held-out data"), 1);
  EXPECT_EQ(folder({{"a.json", record}, {"a.jsonl", record}, {"a.jsonl.gz", packed(record, "gzip")}}), "a");
  EXPECT_EQ(log.count("a.jsonl is taken for a copy of a.json, and is left out, as are 1 more"), 1);
  EXPECT_EQ(folder({{"part.1", "a"}, {"part.2", "b"}, {"Part.2", "c"}}), "c|a|b");
  EXPECT_EQ(folder({{"a.txt", "a"},
                    {"README_zh.md", "R"},
                    {"LICENSE-MIT", "L"},
                    {"Makefile", "M"},
                    {"_metadata", "PAR1"},
                    {"files.json", R"([{"file":"a.txt"}])"},
                    {"labels.json", R"(["a"])"}}),
            "a");
  EXPECT_TRUE(refuses(
      [&] {
        folder({{"a.json", R"([{"body":"a"}])"}, {"load.py", "P"}});
      },
      {"--text-field body"}));

  const ScratchDir tokens;
  tokens.write("input.txt", "text");
  tokens.write("train.bin", std::string("\1\0\2\0", 4));
  EXPECT_EQ(data::find_data_files({tokens.path()}, {}, {.format = "text"}).size(), 1);
}

TEST(Readers, ABrokenObjectTakesOnlyItsOwnLinesWithIt) {
  const ReadOptions skip = {.skip_bad_records = true};
  const CapturedLog log;
  EXPECT_EQ(documents_of("a.json", "  {\n    \"x\": oops\n  }\n  {\n    \"text\": \"a\"\n  }", skip), "a");
  EXPECT_EQ(log.count("skipped 1 of 2 records, at line 1 to 3"), 1);
  EXPECT_EQ(
      documents_of("a.json", "{\"id\":2 x,\n \"meta\":\n {\"text\":\"inner\"}}\n{\"text\":\"a\"}", skip),
      "a");
}

#if WG_WITH_TABLES

TEST(Tables, LoseNoRowInSilence) {
  const CapturedLog log;
  EXPECT_EQ(documents_of("a.csv", "id,text\n1,a\n2,\"open\n3,b\n4,c\n", {.skip_bad_records = true}), "a");
  EXPECT_EQ(log.count("at line 3 to 5"), 1);
  EXPECT_EQ(documents_of("a.tsv", "id\ttext\n1\t\"Go\n2\tb\n3\t6 ft 2\"\n"), "\"Go|b|6 ft 2\"");
  EXPECT_EQ(documents_of("a.csv", "prompt,completion\na,b\nPrompt,Completion\nprompt,prompt"),
            "<a>b|<prompt>prompt");
  expect_refusal("a.csv", "prompt,completion\na,b\ncompletion,prompt\nd,c", {"line 3", "another order"});
}

TEST(Tables, AreKnownWithoutAName) {
  for (const std::string& table :
       std::vector<std::string>{"id, prompt, completion\n1, a, b", "prompt|completion\na|b",
                                "prompt,completion," + std::string(50, 'x') + "\na,b,c",
                                "Title,\n,\n,\n,\n,\n,\nprompt,completion\na,b"}) {
    EXPECT_EQ(piped_documents(table), "<a>b") << table;
  }
  const std::string markdown = "| id | text |\n|---|---|\n| 1 | a |";
  EXPECT_EQ(documents_of("a.md", markdown), markdown);
}

TEST(Tables, GiveTheSameDocumentsAsSpreadsheetsSaveThem) {
  expect_the_three_documents(".csv", kThreeRows);
  expect_the_three_documents(
      ".tsv", "prompt\tcompletion\nSay \"hi\", twice\t\"hi\nhi é😀\"\n\"a;b\tc\"\t x \n007\tNULL");
  const std::u16string_view wide =
      u"\uFEFFMy pairs;;\r\n;;\r\nNo;Prompt ;COMPLETION\r\n"
      u"1;\"Say \"\"hi\"\", twice\";\"hi\nhi é😀\"\r\n\r\n2;\"a;b\tc\"; x \r\n;;\r\n3;007;NULL\r\n";
  expect_the_three_documents(".csv", std::string(as_text(std::as_bytes(std::span(wide)))));
  EXPECT_EQ(documents_of("a.csv", "\uFEFFtext\ra\r\"b\rc\"\r\uFEFFtext\rd"), "a|b\rc|d");
  EXPECT_EQ(documents_of("a.tsv", "text\n\"Go,\" she said\n\"open\nend\n"), "\"Go,\" she said|\"open|end");
  EXPECT_EQ(documents_of("a.csv", "id, prompt, completion\n1, a,  b"), "<a> b");
  const std::string lines(300'000, '\n');
  EXPECT_TRUE(documents_of("a.csv", "text\n\"" + lines + "\"\nb") == lines + "|b");
}

TEST(Tables, RefuseRowsThatTheyCouldMisread) {
  expect_refusal("a.csv", "kind,content\ntext,a\ntext,b", {R"("kind", "content")", "--text-field content"});
  expect_refusal("export", "question;answer\na;b", {"--prompt-field question", "--format text"});
  expect_refusal("a.csv", "id,text\n1,\"a\nb\"\n2,one, two", {"line 4", "3 cells", "header has 2"});
  expect_refusal("a.csv", "text\n\"Go\" she said\n", {"line 2", "closing quote"});
  expect_refusal("a.csv", "text\na\n\"cut\nshort", {"line 3", "never closed"});
  expect_refusal("a.csv", "id, text\n1, \"a\"", {"line 2", "space before an opening quote"});
  expect_refusal("a.csv", "text\ncaf\xE9", {"line 2", "UTF-8"});
  EXPECT_EQ(documents_of("a.csv", "id,text\n1,a\n2\n\xE9,b", {.skip_bad_records = true}), "a|b");
}

// pyarrow wrote the file, in two row groups and with page checksums. Beside "Prompt" and "completion" it has
// a struct "meta", a list "tags", a decimal "price", and "note", whose second value is null.
TEST(Tables, ParquetGivesTheSameDocumentsOrIsRefused) {
  const std::string whole = read_file(WG_DATA_TESTS "/records.parquet");
  expect_the_three_documents(".parquet", whole);
  EXPECT_EQ(documents_of("a.parquet", whole, {.text_field = "note", .skip_bad_records = true}), "one|three");
  expect_refusal("a.parquet", whole, {"row 2", "\"note\" (null)"}, {.text_field = "note"});
  expect_refusal("a.parquet", whole, {"row 1", "not a list"}, {.text_field = "tags"});
  expect_refusal("a.parquet", whole.substr(0, whole.size() - 1), {"cut short"});
  expect_refusal("a.parquet", std::string(whole).replace(whole.find("twice"), 1, "T"), {"checksum"});
}

#else

TEST(Tables, ABuildWithoutThemSaysHowToGetThem) {
  expect_refusal("a.csv", kThreeRows, {"-DWIDEGRAD_TABLES=ON"});
}

#endif

}  // namespace
}  // namespace wg::testing
