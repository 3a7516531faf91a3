#include <algorithm>
#include <map>

#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

/// For an extension without its dot, or a value of --format.
std::optional<FileFormat> format_called(std::string_view name) {
  using enum FileFormat;
  static const std::map<std::string_view, FileFormat> kFormats = {
      {"jsonl", json_lines}, {"ndjson", json_lines}, {"jsonlines", json_lines}, {"json", json},
      {"csv", csv},          {"tsv", tsv},           {"parquet", parquet}};
  const auto found = kFormats.find(name);
  return found != kFormats.end() ? std::optional(found->second) : std::nullopt;
}

std::vector<std::string_view> split_at(std::string_view text, std::string_view marks, size_t most) {
  std::vector<std::string_view> parts;
  for (size_t at = 0, end = 0; at < text.size() && parts.size() < most; at = end + 1) {
    end = std::min(text.size(), text.find_first_of(marks, at));
    if (end > at) parts.push_back(text.substr(at, end - at));
  }
  return parts;
}

/// The first characters that are not white space.
std::string first_marks(std::string_view text) {
  std::string marks;
  for (const std::string_view word : split_at(text, " \t\r\n", 3)) marks += word.substr(0, 3);
  return marks;
}

bool starts_as_json(std::string_view text) {
  const std::string marks = first_marks(text);
  return marks.starts_with("{\"") || marks.starts_with("{'") || marks.starts_with("[{\"");
}

/// Whether `line` names columns: those that are wanted, or with `any_names` others that have no spaces.
bool is_header(std::string_view line, std::string_view delimiter, const ReadOptions& options,
               bool any_names) {
  std::vector<Field> columns;
  bool phrases = false;
  for (std::string_view cell : split_at(line, delimiter, 1000)) {
    if (cell.size() > 2 && cell.starts_with('"') && cell.ends_with('"'))
      cell = cell.substr(1, cell.size() - 2);
    phrases |= cell.find(' ', 1) != cell.npos;
    any_names &= cell.size() <= 40;
    any_names &= std::ranges::all_of(cell, [](uint8_t c) { return std::isalnum(c) || c == '_'; });
    columns.push_back({std::string(cell)});
  }
  if (columns.size() < 2) return any_names && names_a_document(columns, options);
  // Prose has a space after each comma, and more between its words.
  const bool prose = delimiter != "\t" && line.find(std::string(delimiter) + " ") != line.npos && phrases;
  return any_names || (!prose && names_a_document(columns, options));
}

/// A title or a broken line may stand above the records.
std::optional<FileFormat> format_by_content(std::string_view text, const ReadOptions& options) {
  if (starts_as_json(text)) return FileFormat::json;
  const std::vector<std::string_view> lines = split_at(text, "\r\n", kMaxTitleRows + 2);
  for (size_t i = 0; i + 1 < lines.size(); ++i) {
    const auto is_object = [](std::string_view line) {
      return line.starts_with("{\"") && line.ends_with('}');
    };
    if (is_object(lines[i]) && is_object(lines[i + 1])) return FileFormat::json;
    for (const std::string_view delimiter : {",", ";", "\t", "|"}) {
      if (lines[i].starts_with('|')) break;  // a table in Markdown
      const bool split = lines[i].find(delimiter) != text.npos;
      const bool goes_on = lines[i + 1].find(delimiter) != text.npos || lines[i + 1].find('"') != text.npos;
      if ((!split || goes_on) &&
          is_header(lines[i], delimiter, options, i == 0 && (delimiter != "|" || !split)))
        return delimiter == "\t" ? FileFormat::tsv : FileFormat::csv;
    }
  }
  return std::nullopt;
}

/// The stream's first block as UTF-8.
std::string starting_text(const ByteStream& stream) {
  if (!has_byte_order_mark(stream.start())) return std::string(stream.start());
  std::string text;
  TextReader(stream.name(), [&] { return std::string(stream.start()); }).append_to(text);
  return text;
}

}  // namespace

std::filesystem::path plain_name(const std::filesystem::path& path) {
  std::string lower = path.filename();
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  std::filesystem::path name = lower;
  for (const char* suffix : {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"}) {
    if (name.extension() == suffix) return name.stem();
  }
  return name;
}

std::optional<FileFormat> format_by_name(const std::filesystem::path& path) {
  const std::string extension = plain_name(path).extension();
  return extension.empty() ? std::nullopt : format_called(extension.substr(1));
}

std::optional<FileFormat> detect_format(const std::filesystem::path& path, const ByteStream& stream,
                                        const ReadOptions& options) {
  const std::string_view start = stream.start();
  const bool binary = start.substr(0, 4096).find('\0') != start.npos && !has_byte_order_mark(start);
  if (binary && start.starts_with("PAR1")) {
    WG_REQUIRE(options.format.empty() || options.format == "parquet", "{}: is Parquet, but --format says {}",
               stream.name(), options.format);
    return FileFormat::parquet;
  }
  require_unpacked(start, stream.name());
  if (options.format == "text" && !binary) return FileFormat::text;
  std::optional<FileFormat> format = format_by_name(path);
  if (!options.format.empty() && options.format != "text" &&
      (options.format != "csv" || format != FileFormat::tsv)) {
    format = format_called(options.format);
    WG_REQUIRE(format, "the format must be text, jsonl, json, csv or parquet, not {}", options.format);
  }
  const std::string extension = plain_name(path).extension();
  const bool named_text = extension == ".txt" || extension == ".text" || extension == ".md";
  if (!format && binary) return named_text ? std::optional(FileFormat::text) : std::nullopt;

  const std::string text = starting_text(stream);
  if (!format) {
    format = format_by_content(text, options);
    if (!format) return FileFormat::text;
    const bool json = format == FileFormat::json;
    WG_REQUIRE(
        !named_text || has_field_flags(options),
        "{}: is named as text, but starts as {} does; give --format {} to read its records, or --format "
        "text to take it as it is",
        stream.name(), json ? "JSON" : "a table", json ? "jsonl" : "csv");
  }
  if (format != FileFormat::json && format != FileFormat::json_lines) return format;
  // One reader takes both, so this only settles the name.
  const std::vector<std::string_view> lines = split_at(text, "\r\n", 1);
  const bool spread = first_marks(text).starts_with('[') || (!lines.empty() && first_marks(lines[0]) == "{");
  return spread ? FileFormat::json : FileFormat::json_lines;
}

std::unique_ptr<RecordReader> read_records(const DataFile& file, ByteStream& stream,
                                           const ReadOptions& options) {
  if (file.format == FileFormat::parquet) return read_parquet(stream, options, file.piped ? "" : file.path);
  if (file.format == FileFormat::csv || file.format == FileFormat::tsv)
    return read_csv(stream, options, file.format == FileFormat::tsv ? '\t' : ',');
  return read_json(stream, options);
}

RecordKinds look_at_records(const std::vector<std::filesystem::path>& paths, const ReadOptions& options,
                            Split split) {
  constexpr int kFiles = 64, kRecords = 16;
  RecordKinds kinds;
  int files = 0;
  const auto look_at = [&](const DataFile& file) {
    if (file.holds_tokens() || file.format == FileFormat::text || ++files > kFiles) return;
    ByteStream stream(file);
    const std::unique_ptr<RecordReader> records = read_records(file, stream, options);
    std::optional<Record> record;
    for (int i = 0; i < kRecords && (record = records->next()); ++i) {
      if (!record->fault.empty()) continue;
      kinds.preferences |= holds_preference(record->fields, options);
      kinds.chats |= names_a_conversation(record->fields, options) ||
                     std::ranges::any_of(record->fields, [&](const Field& field) {
                       const WantedKeys keys(options);
                       return (same_key(field.key, keys.prompt) || same_key(field.key, "chosen")) &&
                              holds_messages(field);
                     });
    }
  };
  for (const std::filesystem::path& path : paths) {
    std::error_code ignored;
    if (path == "-" || is_other(status(path, ignored))) continue;
    logging::detail::quietly([&] {
      try {
        std::ranges::for_each(find_data_files({path}, {}, options, split), look_at);
      } catch (const InputError&) {
        return;
      }
    });
  }
  return kinds;
}

DocumentReader read_documents(const DataFile& file, ByteStream& stream, const ReadOptions& options) {
  const bool guessed =
      options.format.empty() && !format_by_name(file.path) && file.format != FileFormat::parquet;
  const std::string advice = guessed ? "; if it is plain text, give --format text" : "";
  try {
    return {read_records(file, stream, options), stream.name(), options, advice};
  } catch (const InputError& error) {
    refuse("{}{}", error.what(), advice);
  }
}

}  // namespace wg::data
