#include <cmath>

#include <widegrad/core/format.h>
#include <widegrad/core/json.h>
#include <widegrad/core/text.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

template <size_t N>
std::string decoded_text(const char (&bytes)[N]) {
  const ScratchDir dir;
  std::string text;
  for (TextReader reader(dir.write("in.txt", {bytes, N - 1})); reader.append_to(text);) continue;
  return text;
}

TEST(Text, DecodesByTheByteOrderMarkAndChangesNothingElse) {
  const std::string text = "é\r\n😀";
  EXPECT_EQ(decoded_text("é\r\n😀"), text);
  EXPECT_EQ(decoded_text("\xEF\xBB\xBFé\r\n😀"), text);
  EXPECT_EQ(decoded_text("\xFF\xFE\xE9\0\r\0\n\0\x3D\xD8\0\xDE"), text);
  EXPECT_EQ(decoded_text("\xFE\xFF\0\xE9\0\r\0\n\xD8\x3D\xDE\0"), text);
  EXPECT_EQ(decoded_text("\xFF\xFE\0\0\0\xF6\x01\0"), "😀");
  EXPECT_EQ(decoded_text("\0\0\xFE\xFF\0\0\x4E\x2D"), "中");
}

TEST(Text, RefusesWhatItCannotDecode) {
  EXPECT_TRUE(refuses([] { decoded_text("\xFF\xFEx\0y"); }, {"in.txt", "UTF-16", "cut short"}));
  EXPECT_TRUE(refuses([] { decoded_text("\xFF\xFE\n\0\x3D\xD8x\0"); }, {"in.txt", "line 2", "UTF-16"}));
  EXPECT_TRUE(refuses([] { decoded_text("t\0e\0x\0t\0"); }, {"in.txt", "no byte-order mark"}));
  EXPECT_TRUE(refuses([] { decoded_text("\x1F\x8B\x08\0"); }, {"in.txt", "gzip", "unpack"}));
  EXPECT_TRUE(refuses([] { decoded_text("\x28\xB5\x2F\xFD"); }, {"Zstandard"}));
  EXPECT_TRUE(
      refuses([] { decoded_text("version https://git-lfs.github.com/spec/v1\n"); }, {"git lfs pull"}));
  EXPECT_TRUE(
      refuses([] { require_utf8("one\ntwo caf\xE9!", "in.txt"); }, {"in.txt", "line 2", "0xE9 at byte 11"}));
}

TEST(Text, FindsEveryKindOfMalformedUtf8) {
  EXPECT_EQ(find_invalid_utf8("plain ASCII, é, \xED\x9F\xBF and \xF4\x8F\xBF\xBF"), std::nullopt);
  for (const std::string bad : {"\x80", "\xC0\xAF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF",
                                "\xF4\x90\x80\x80", "\xF5\x80\x80\x80", "\xE4\xB8", "\xE4\xB8!"}) {
    EXPECT_EQ(find_invalid_utf8("123456789" + bad), 9) << excerpt(bad);
  }
  EXPECT_EQ(whole_characters(std::string_view("\xE4\xB8").substr(1)), "\xB8");
  EXPECT_EQ(whole_characters("é\xE4\xB8"), "é");
  EXPECT_EQ(whole_characters("\xE4\xB8!"), "\xE4\xB8!");
  EXPECT_EQ(replace_invalid_utf8("x\xE4\xB8y\x80\x80"), "x\uFFFDy\uFFFD\uFFFD");
  EXPECT_EQ(excerpt("é\n\x1B[\xFF"), "é\\n\\x1B[\\xFF");
  EXPECT_EQ(excerpt("abcdef", 3), "abc...");
}

TEST(Json, ReadsTypedFields) {
  const Json json = Json::parse(R"({"n": 12.0, "x": -3, "s": "\u00e9", "a": [true], "none": null,
                                    "seed": 18446744073709551615})",
                                "c.json");
  EXPECT_EQ(json.get<int>("n"), 12);
  EXPECT_EQ(json.get<double>("x"), -3);
  EXPECT_EQ(json.get<std::string>("s"), "é");
  EXPECT_EQ(json.get<uint64_t>("seed"), UINT64_MAX);
  EXPECT_TRUE(json["a"].elements()[0].as<bool>());
  EXPECT_EQ(json.get<int>("none", 7), 7);
  EXPECT_EQ(json.get<int>("absent", 8), 8);
  EXPECT_EQ(json.dump(), R"({"a":[true],"n":12.0,"none":null,"s":"é","seed":18446744073709551615,"x":-3})");
  EXPECT_EQ(Json("a\"\n\xFF").dump(), "\"a\\\"\\n\uFFFD\"");
}

TEST(Json, ErrorsNameTheFileAndKey) {
  const Json json =
      Json::parse(R"({"a": {"b": [1, "two"]}, "half": 0.5, "big": 4294967296, "far": 1e99})", "c.json");
  EXPECT_TRUE(refuses([&] { json["a"]["b"].elements()[1].as<int64_t>(); },
                      {R"(c.json: a.b[1] must be an integer, not "two")"}));
  EXPECT_TRUE(refuses([&] { json["a"]["c"]; }, {R"(c.json: a lacks the key "c")"}));
  EXPECT_TRUE(refuses([&] { json.get<int64_t>("half"); }, {"half must be an integer"}));
  EXPECT_TRUE(refuses([&] { json.get<int>("big"); }, {"big", "to 2147483647"}));
  EXPECT_TRUE(refuses([&] { json.get<float>("far"); }, {"far", "fp32"}));
  EXPECT_TRUE(refuses([&] { json["half"].has("x"); }, {"half must be an object"}));
}

TEST(Json, RefusesDamageAndStopsAtItsLimits) {
  const auto parsing = [](const std::string& text) { return [text] { Json::parse(text, "c.json"); }; };
  EXPECT_TRUE(refuses(parsing("{\n\"a\": 1,\n}"), {"c.json", "line 3, column 1"}));
  EXPECT_TRUE(refuses(parsing(R"({"a": 1, "b": 2, "a": 3})"), {"\"a\" appears twice"}));
  EXPECT_TRUE(refuses(parsing(std::string("{}\0x", 4)), {"byte 2 is zero"}));
  EXPECT_NO_THROW(parsing(std::string(kMaxJsonDepth, '[') + std::string(kMaxJsonDepth, ']'))());
  EXPECT_TRUE(refuses(parsing(std::string(1'000'000, '[')), {"deeper than 64"}));
  std::string many(2 * kMaxJsonValues, ',');
  for (size_t i = 0; i < many.size(); i += 2) many[i] = '0';
  EXPECT_TRUE(refuses(parsing('[' + many + "0]"), {"more than 4000000"}));

  const ScratchDir dir;
  std::filesystem::resize_file(dir.write("huge.json", "{"), kMaxJsonBytes + 1);
  EXPECT_TRUE(refuses([&] { Json::read(dir / "huge.json"); }, {"huge.json", "limit"}));
  EXPECT_EQ(Json::read(dir.write("wide.json", std::string("\xFF\xFE[\0\r\0\n\0]\0", 10))).dump(), "[]");
}

TEST(Figures, AreEasyToRead) {
  EXPECT_EQ(format_count(124439808), "124,439,808");
  EXPECT_EQ(format_count(-999), "-999");
  EXPECT_EQ(format_bytes(3 << 29), "1.50 GiB");
  EXPECT_EQ(format_bytes(INT64_MAX), "8.00 EiB");
  EXPECT_EQ(format_duration(59.6), "1m00s");
  EXPECT_EQ(format_duration(7800), "2h10m");
}

TEST(Text, ACharacterMayStraddleTwoBlocks) {
  const ScratchDir dir;
  std::string bytes = "\xFF\xFE", text;
  for (int i = 0; i < 100'000; ++i) {
    bytes.append("\x3D\xD8\0\xDE", 4);
    text += "😀";
  }
  EXPECT_TRUE(read_text(dir.write("in.txt", bytes)) == text);
}

TEST(Text, WhatOnlyBeginsLikeAPackedFileIsLeftAlone) {
  EXPECT_EQ(decoded_text("+/v8 is base64"), "+/v8 is base64");
  EXPECT_EQ(decoded_text("BZh is how it starts"), "BZh is how it starts");
  EXPECT_EQ(decoded_text("PAR1 and a zero"), "PAR1 and a zero");
  EXPECT_NO_THROW(require_unpacked("\x1F\x8B" + std::string(100, '\1'), "ids.bin"));
  EXPECT_EQ(decoded_text("\xFB\xEE\x28"), "\xFB\xEE\x28");
  const CapturedLog log;
  EXPECT_EQ(decoded_text("a stray\0zero"), std::string("a stray\0zero", 12));
  EXPECT_EQ(log.count("has zero bytes; if it is UTF-16"), 1);
  EXPECT_TRUE(refuses([] { decoded_text("\x93NUMPY\x01\0v\0{"); }, {"NumPy"}));
  EXPECT_TRUE(refuses([] { decoded_text("PAR1\x15\x04\x15\0"); }, {"Parquet"}));
  for (const auto& [start, kind] :
       std::map<std::string, std::string>{{"\xFD\x37zXZ", "XZ"},
                                          {"BZh91AY&SY", "bzip2"},
                                          {"\x04\"M\x18", "LZ4"},
                                          {"7z\xBC\xAF'\x1C", "7-zip"},
                                          {"%PDF-1.7", "PDF"},
                                          {std::string(257, 'a') + "ustar", "tar"}}) {
    const std::string bytes = start + '\0';
    EXPECT_TRUE(refuses([&] { require_unpacked(bytes, "a"); }, {kind})) << kind;
  }
}

TEST(Log, UsersTextCannotSteerTheTerminalOrForgeALine) {
  ::testing::internal::CaptureStderr();
  logging::error("{}: no such file", "x\x1b[31m\u009B\nerror: forged");
  logging::error("a table\n\nrow\x07");
  logging::info("a\tb\nerror: forged");
  const std::string log = ::testing::internal::GetCapturedStderr();
  for (const char* shown : {R"(x\x1B[31m\u009B\nerror: forged: no such file)", "a table\n  | \n  | row\\x07",
                            "a\tb\n  | error: forged"})
    EXPECT_NE(log.find(shown), std::string::npos) << log;
}

TEST(Json, IsBuiltFromValuesAndKeepsTheirOrder) {
  const Json json = Json::object({{"z", 2.0},
                                  {"a", std::vector{1, 2}},
                                  {"nan", NAN},
                                  {"none", std::optional<int>()},
                                  {"text", "a,\n\xFF"},
                                  {"empty", Json::array({})},
                                  {"on", true}});
  EXPECT_EQ(
      json.line(),
      R"({"z": 2.0, "a": [1, 2], "nan": null, "none": null, "text": "a,\n�", "empty": [], "on": true})");
}

TEST(Printable, EscapesWhatTurnsTextRoundAndLeavesProseItsMarks) {
  for (const char last : {'\xAA', '\xAB', '\xAC', '\xAD', '\xAE'})
    EXPECT_TRUE(printable(std::string("\xE2\x80") + last, "\n").starts_with("\\u202"));
  EXPECT_EQ(printable(std::string("\xE2\x81") + '\xA7', "\n"), "\\u2067");
  EXPECT_EQ(printable("a\u200F\u200B\uFEFF\U000E0041"), "a\\u200F\\u200B\\uFEFF\\U000E0041");
  const std::string joined = "\u0645\u06CC\u200C\u0631\u0648\u0645 \U0001F469\u200D\U0001F52C";
  EXPECT_EQ(printable(joined), joined);
  const std::string prose = "\u05E9\u05DC\u05D5\u05DD\u200F!\n\U0001F3F4\U000E0067\U000E007F";
  EXPECT_EQ(printable(prose, "\n"), prose);
}

}  // namespace
}  // namespace wg::testing
