// Records in CSV and TSV, as spreadsheets save them. Arrow parses each row.
#include <algorithm>

#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/apps/data/readers/tables.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::data {
namespace {

class CsvRecords : public RecordReader {
 public:
  CsvRecords(ByteStream& stream, const ReadOptions& options, char usual)
      : tables_(load_tables(stream.name())), text_(stream), options_(options) {
    find_header(usual);
  }

  std::optional<Record> next() override {
    while (text_.end_of_line() > 0) {
      Record record = {text_.line()};
      Row row = parse(0, delimiter_);
      const std::string_view lines = text_.rest().substr(0, row.size);
      record.more_lines = std::ranges::count(lines.substr(0, lines.find_last_not_of("\r\n")), '\n');
      text_.skip(row.size);
      if (spaced_) drop_spaces(row);
      if (row.fault.empty() && row.filled() == 0) continue;
      if (row.fault.empty() && repeats_header(row, record.place)) {
        if (!std::exchange(warned_, true))
          logging::warning("{}: line {} repeats the header, and is left out", name(), record.place);
        continue;
      }
      record.fault = std::move(row.fault);
      if (record.fault.empty() && row.cells.size() != header_.size()) {
        record.fault = fmt::format(
            "has {}, but the header has {}; put a cell in quotes if it holds a line end or '{}'",
            format_count(std::ssize(row.cells), "cell"), header_.size(), printable({&delimiter_, 1}));
      }
      if (record.fault.empty()) record.fields = header_;
      for (size_t i = 0; i < record.fields.size(); ++i) record.fields[i].value = std::move(row.cells[i].text);
      return record;
    }
    return std::nullopt;
  }
  int64_t position() const override { return text_.stream().position(); }

 private:
  struct Row {
    size_t size = 0;
    std::vector<CsvCell> cells;
    std::string fault;

    int64_t filled() const {
      return std::ranges::count_if(cells, [](const CsvCell& cell) {
        return cell.quoted ? !cell.text.empty() : cell.text.find_first_not_of(" \t") != cell.text.npos;
      });
    }
    std::vector<Field> as_header() const {
      std::vector<Field> fields;
      for (const CsvCell& cell : cells) fields.push_back({cell.text, Field::Kind::text, "", "", true});
      return fields;
    }
  };

  const std::string& name() const { return text_.stream().name(); }

  /// Parses the row at the start of `text`. Its size stays 0 if a quote is open at the end.
  void parse_into(Row& row, std::string_view text, char delimiter, bool quoting) const {
    try {
      const bool whole = text.ends_with('\n');
      const size_t size = tables_.parse_csv_row(whole ? text : std::string_view(std::string(text) + '\n'),
                                                delimiter, quoting, row.cells);
      row.size = std::min(size, text.size());
    } catch (const std::exception& error) {
      refuse("{}: line {} cannot be read as a row: {}", name(), text_.line(), excerpt(error.what(), 200));
    }
  }

  /// Arrow takes `"a" b` for `a b`. Writing the cells out again shows whether it dropped a quote.
  static bool quotes_are_whole(const Row& row, std::string_view text) {
    size_t at = 0;
    for (const CsvCell& cell : row.cells) {
      at += cell.text.size() + 1;
      if (!cell.quoted) continue;
      at += 2 + std::ranges::count(cell.text, '"');
      if (at - 2 >= text.size() || text[at - 2] != '"') return false;
    }
    return text.find_first_not_of("\r\n", at - 1) == text.npos;
  }

  /// Whether each of several lines of TSV has the header's cells, so that its quotes pair up only by chance.
  bool spans_whole_rows(std::string_view text) const {
    if (delimiter_ != '\t' || header_.size() < 2) return false;
    int lines = 0;
    for (size_t at = 0, end = 0; at < text.size(); at = end + 1, ++lines) {
      end = std::min(text.size(), text.find('\n', at));
      if (std::ranges::count(text.substr(at, end - at), '\t') + 1 != std::ssize(header_)) return false;
    }
    return lines > 1;
  }

  /// The row that starts `from` bytes into the text in hand.
  Row parse(size_t from, char delimiter) {
    Row row;
    const size_t first_end = text_.end_of_line(from);
    for (size_t end = first_end, tried = 0; row.size == 0 && end > tried;) {
      parse_into(row, text_.rest().substr(from, end - from), delimiter, true);
      tried = end;
      if (row.size > 0) break;
      text_.require_fits(end - from);
      const size_t further = std::min(2 * end - from, from + kMaxRecordBytes);
      while (text_.rest().size() < further && text_.grow()) continue;
      end = text_.end_of_line(further);
    }
    text_.require_fits(row.size);
    const std::string_view text = text_.rest().substr(from, row.size);
    if (row.size > 0 && quotes_are_whole(row, text) && !spans_whole_rows(text)) return row;
    const size_t size = row.size;
    // Programs write TSV with no quoting at all, so there a quote that encloses no cell is text.
    parse_into(row, text_.rest().substr(from, first_end - from), delimiter, false);
    if (delimiter == '\t' && (size > 0 || first_end < text_.rest().size() || text_.rest().ends_with('\n')))
      return row;
    row.fault = size == 0 ? "opens a quote that is never closed, so the file may be cut short"
                          : "has text after a closing quote; write each quote inside a cell twice";
    // The lines inside the quotes are not rows.
    row.size = size > 0 ? size : text_.rest().size() - from;
    return row;
  }

  /// The header is the first row that names the columns, under any delimiter. Only narrower rows, such as a
  /// title, may stand above it, so that a cell which says "text" is not taken for one.
  void find_header(char usual) {
    Row widest;
    std::optional<std::pair<size_t, Row>> found;  // with its offset
    for (const char delimiter : {usual, ',', ';', '\t', '|'}) {
      int64_t above = 0;
      size_t from = 0;
      for (int rows = 0; rows <= kMaxTitleRows && text_.end_of_line(from) > from; ++rows) {
        // A line at a time, since under the wrong delimiter quotes do not pair up.
        const size_t end = text_.end_of_line(from);
        Row row;
        parse_into(row, text_.rest().substr(from, end - from), delimiter, true);
        const bool wider = row.filled() > above || (row.filled() == 1 && above == 1);
        if (wider && names_a_document(row.as_header(), options_) &&
            (!found || row.filled() > found->second.filled())) {
          found = {from, row};
          delimiter_ = delimiter;
        }
        if (found && from >= found->first) break;
        if (row.filled() > widest.filled() && (rows == 0 || widest.filled() < 2)) widest = row;
        above = std::max(above, row.filled());
        from = end;
      }
    }
    if (!found && widest.filled() == 0) return text_.skip(text_.rest().find_first_not_of("\r\n"));
    WG_REQUIRE(found, "{}: its header {}", name(), explain_missing(widest.as_header(), options_));
    const std::string_view title = text_.rest().substr(0, found->first);
    const bool titled = title.find_first_not_of(",;\t|\" \r\n") != title.npos;
    text_.skip(found->first);
    if (titled)
      logging::warning("{}: the header is line {}; what is above it is left out", name(), text_.line());
    text_.skip(found->second.size);
    header_ = found->second.as_header();
    spaced_ = header_.size() > 1 && std::all_of(header_.begin() + 1, header_.end(), [](const Field& column) {
                return column.key.starts_with(' ');
              });
    for (Field& column : header_) {
      if (spaced_ && column.key.starts_with(' ')) column.key.erase(0, 1);
    }
  }

  /// For a table that was typed with a space after each delimiter.
  static void drop_spaces(Row& row) {
    for (size_t i = 1; i < row.cells.size(); ++i) {
      CsvCell& cell = row.cells[i];
      if (cell.quoted || !cell.text.starts_with(' ')) continue;
      cell.text.erase(0, 1);
      if (cell.text.starts_with('"')) row.fault = "has a space before an opening quote; remove the space";
    }
  }

  /// As it does where files were joined.
  bool repeats_header(const Row& row, int64_t line) const {
    const auto same = [](const Field& a, const Field& b) {
      return same_key(a.key, b.key) || same_key(b.key, a.key);
    };
    const auto unmarked = [](std::string_view text) {
      return text.substr(text.starts_with("\uFEFF") ? 3 : 0);
    };
    const auto in_header = [&](const CsvCell& cell) {
      return std::ranges::any_of(header_, [&](const Field& column) {
        return same_key(unmarked(cell.text), column.key) || same_key(column.key, unmarked(cell.text));
      });
    };
    if (row.cells.size() != header_.size() || !std::ranges::all_of(row.cells, in_header)) return false;
    std::vector<Field> names = row.as_header();
    names[0].key = std::string(unmarked(names[0].key));
    if (std::ranges::equal(names, header_, same)) return true;
    WG_REQUIRE(!std::is_permutation(names.begin(), names.end(), header_.begin(), same),
               "{}: line {} is the header in another order; keep the tables in files of their own", name(),
               line);
    return false;
  }

  const Tables& tables_;
  RecordText text_;
  const ReadOptions& options_;
  std::vector<Field> header_;
  char delimiter_ = ',';
  bool spaced_ = false, warned_ = false;
};

}  // namespace

std::unique_ptr<RecordReader> read_csv(ByteStream& stream, const ReadOptions& options, char usual) {
  return std::make_unique<CsvRecords>(stream, options, usual);
}

}  // namespace wg::data
