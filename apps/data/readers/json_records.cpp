// Records in JSON. RapidJSON parses each: unlike the parser of core/json.h, it takes Python's NaN, and leaves
// the text of keys that are not used unchecked.
#include <algorithm>

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>
#include <rapidjson/writer.h>

#include <widegrad/apps/data/readers/fields.h>

namespace wg::data {
namespace {

constexpr int kMaxRecordDepth = 1'000'000;

/// Takes the outermost object's members from the parser's events.
struct MemberCollector : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, MemberCollector> {
  const ReadOptions& options;
  Record& record;
  int depth = 0;
  bool kept = false, wanted = false;  // of the last key
  rapidjson::StringBuffer buffer = {};
  rapidjson::Writer<rapidjson::StringBuffer> writer{buffer};

  void note(Field::Kind kind, std::string_view what, std::string_view text = {}) {
    if (depth == 0)
      record.fault = fmt::format("is {}, where a record is an object such as {}", what, kExample);
    if (depth == 1 && kept) {
      record.fields.back().kind = kind;
      record.fields.back().value = kind != Field::Kind::text ? what : wanted ? text : "";
    }
  }
  /// Passes an event inside a wanted value on to the writer, and gives the field what that completes.
  template <class Event>
  bool copy(const Event& event) {
    if (!kept || !wanted || depth == 0 || record.fields.back().kind != Field::Kind::other) return true;
    event();
    if (!writer.IsComplete()) return true;
    record.fields.back().json.assign(buffer.GetString(), buffer.GetSize());
    buffer.Clear();
    writer.Reset(buffer);
    return true;
  }
  bool Null() {
    note(Field::Kind::null, "null");
    return copy([&] { writer.Null(); });
  }
  bool Bool(bool truth) {
    note(Field::Kind::other, truth ? "true" : "false");
    return copy([&] { writer.Bool(truth); });
  }
  bool RawNumber(const char* text, unsigned size, bool /*copy*/) {
    const bool finite = size > 0 && std::isdigit(text[size - 1]);
    note(Field::Kind::other, finite ? "a number" : "NaN or Infinity");
    return copy([&] { finite ? writer.RawValue(text, size, rapidjson::kNumberType) : writer.Null(); });
  }
  bool String(const char* text, unsigned size, bool /*copy*/) {
    note(Field::Kind::text, "a string", {text, size});
    return copy([&] { writer.String(text, size); });
  }
  bool Key(const char* text, unsigned size, bool /*copy*/) {
    if (depth != 1) return copy([&] { writer.Key(text, size); });
    wanted = is_wanted({text, size}, options);
    // Other keys are only for messages.
    kept = record.fields.size() < (wanted ? 1000 : 100);
    if (kept) record.fields.push_back({{text, size}, Field::Kind::null});
    return true;
  }
  bool StartObject() {
    if (depth > 0) note(Field::Kind::other, "an object");
    return copy([&] { writer.StartObject(); }) && deeper();
  }
  bool StartArray() {
    note(Field::Kind::other, "a list");
    return copy([&] { writer.StartArray(); }) && deeper();
  }
  bool EndObject(unsigned /*members*/) {
    return --depth >= 0 && copy([&] { writer.EndObject(); });
  }
  bool EndArray(unsigned /*elements*/) {
    return --depth >= 0 && copy([&] { writer.EndArray(); });
  }
  bool deeper() { return ++depth <= kMaxRecordDepth; }

  static constexpr const char* kExample = R"({"text": "..."})";
};

/// Overwrites each escape of half a surrogate pair with bytes that are not UTF-8. The parser lets those
/// through, so they matter only in text that is used. `text` starts at an escape.
void blot_half_pairs(std::span<char> text) {
  const std::string_view view(text.data(), text.size());
  const auto is_half = [&](size_t at, std::string_view second_digits) {
    return at + 6 <= view.size() && (view.substr(at, 3) == "\\ud" || view.substr(at, 3) == "\\uD") &&
           second_digits.find(view[at + 3]) != view.npos;
  };
  // The other half of a pair near the end may be yet to come.
  for (size_t at = 0; at == 0 || (at != view.npos && at + 12 <= view.size()); at = view.find('\\', at + 2)) {
    if (at > 0 && is_half(at, "89abAB") && is_half(at + 6, "cdefCDEF")) {
      at += 6;
    } else if (is_half(at, "89abcdefABCDEF")) {
      std::fill_n(&text[at], 4, '\xFF');
    }
  }
}

class JsonRecords : public RecordReader {
 public:
  JsonRecords(ByteStream& stream, const ReadOptions& options) : text_(stream), options_(options) {}

  std::optional<Record> next() override {
    if (!find_record()) return std::nullopt;
    Record record = {text_.line()};
    const auto [size, error] = parse(record);
    if (error.empty()) {
      text_.skip(size);
      return record;
    }
    const std::string_view before = text_.rest().substr(0, size);
    const int64_t line = record.place + std::ranges::count(before, '\n');
    const std::string fault =
        fmt::format("is not valid JSON at column {}: {}", size - (before.rfind('\n') + 1) + 1, error);
    WG_REQUIRE(!in_array_, "{}: line {}: {}; nothing after it in the array can be read", name(), line, fault);
    record.fault =
        line == record.place ? fault : fmt::format("starts a record whose line {} {}", line, fault);
    skip_broken_record(record);
    return record;
  }
  int64_t position() const override { return text_.stream().position(); }

 private:
  const std::string& name() const { return text_.stream().name(); }

  /// The next character that is not white space, or EOF. Files that were joined leave marks between records.
  int peek() {
    while (true) {
      const std::string_view space = text_.rest().substr(0, text_.rest().find_first_not_of(" \t\r\n"));
      const size_t line_end = space.find_last_of("\r\n");
      indent_ = line_end == space.npos ? indent_ + space.size() : space.size() - line_end - 1;
      text_.skip(space.size());
      if (text_.rest().size() < 3 && text_.grow()) continue;
      if (!text_.rest().starts_with("\uFEFF")) break;
      text_.skip(3);
    }
    return text_.rest().empty() ? EOF : static_cast<unsigned char>(text_.rest()[0]);
  }

  /// Steps over the brackets and commas around records. False at the end.
  bool find_record() {
    for (bool separated = false;; text_.skip(1)) {
      const int next = peek();
      if (!in_array_ && next == '[' && !seen_lines_) {
        in_array_ = separated = true;
      } else if (in_array_ && next == ']') {
        in_array_ = false;
      } else if (next == ',' && !separated) {
        separated = true;
      } else {
        WG_REQUIRE(!in_array_ || next != EOF, "{}: is cut short: it ends at line {}, inside its JSON array",
                   name(), text_.line());
        WG_REQUIRE(!in_array_ || separated, "{}: line {}: is not valid JSON: a comma or ] is missing", name(),
                   text_.line());
        seen_lines_ |= !in_array_;
        return next != EOF;
      }
    }
  }

  /// The record's size, or the offset of an error with its cause.
  std::pair<size_t, std::string> parse(Record& record) {
    using namespace rapidjson;
    constexpr unsigned kFlags =
        kParseIterativeFlag | kParseStopWhenDoneFlag | kParseNanAndInfFlag | kParseNumbersAsStringsFlag;
    for (int huge_numbers = 0;;) {
      record = {record.place};
      MemberCollector collector{{}, options_, record};
      StringStream input(text_.data());
      const ParseResult result = parser_.Parse<kFlags>(input, collector);
      text_.require_fits(input.Tell());
      // What looks wrong near the end of the text in hand may only be unfinished.
      if (input.Tell() + 16 > text_.rest().size() && text_.grow()) continue;
      if (!result.IsError()) return {input.Tell(), ""};
      const std::span<char> bad(text_.data() + result.Offset(), text_.rest().size() - result.Offset());
      if (result.Code() == kParseErrorStringUnicodeSurrogateInvalid && bad.size() >= 6 && bad[0] == '\\') {
        blot_half_pairs(bad);
      } else if (result.Code() == kParseErrorNumberTooBig && ++huge_numbers <= 100) {
        // Only small numbers are ever used.
        std::fill_n(bad.data(), strspn(bad.data(), "+-.0123456789eE"), ' ');
        bad[0] = '0';
      } else if (collector.depth > kMaxRecordDepth) {
        return {result.Offset(), fmt::format("it nests deeper than {} levels, the limit", kMaxRecordDepth)};
      } else {
        return {result.Offset(), cause(result.Code(), {bad.data(), bad.size()})};
      }
    }
  }

  static std::string cause(rapidjson::ParseErrorCode code, std::string_view rest) {
    if (rest.empty()) return "the file ends inside the record";
    const char found = rest[0];
    if (found == '\n' || found == '\r') return "the line ends inside a string";
    if (code == rapidjson::kParseErrorStringEscapeInvalid && found != '\\')
      return "a string has a tab or another control character that is not escaped";
    const std::string_view words = rapidjson::GetParseError_En(code);
    return fmt::format("{:c}{}, at `{}`", std::tolower(words[0]), words.substr(1, words.size() - 2),
                       excerpt(rest.substr(0, rest.find_first_of("\r\n")), 20));
  }

  /// The objects inside a record of several lines are indented further than it is, and are not records.
  void skip_broken_record(Record& record) {
    const size_t size = text_.end_of_line(), own_indent = indent_;
    const bool opens_alone =
        text_.rest().substr(0, size).find_first_not_of("{ \t\r\n") == std::string_view::npos;
    for (bool more = true; more;) {
      record.more_lines = text_.line() - record.place;
      text_.skip(text_.end_of_line());
      indent_ = 0;
      const int next = peek();
      more = next != EOF && (indent_ > own_indent || next == '}' || (opens_alone && next != '{'));
    }
  }

  RecordText text_;
  const ReadOptions& options_;
  rapidjson::Reader parser_;
  size_t indent_ = 0;  // of the line in hand
  bool in_array_ = false, seen_lines_ = false;
};

}  // namespace

std::unique_ptr<RecordReader> read_json(ByteStream& stream, const ReadOptions& options) {
  return std::make_unique<JsonRecords>(stream, options);
}

}  // namespace wg::data
