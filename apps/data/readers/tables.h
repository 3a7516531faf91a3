// The seam to libwidegrad_tables.so, which holds all use of Apache Arrow and is loaded for the first table.
// It calls nothing in libwidegrad.so, and reports damage as a std::exception. Internal.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace wg::data {

struct CsvCell {
  std::string text;
  bool quoted;
};

struct ParquetColumn {
  std::string name;
  std::string other;  ///< For one that does not hold text, words such as "a list".
};

class ParquetTable {
 public:
  virtual ~ParquetTable() = default;

  virtual std::vector<ParquetColumn> columns() const = 0;
  virtual int64_t rows() const = 0;
  /// The next row's value in a column, or none for null: its text, or JSON in a column of another kind. It
  /// lasts until the next call for that column.
  virtual std::optional<std::string_view> next(int column) = 0;
};

struct Tables {
  /// Parses the first row of `text`, and returns its size with its line end, or 0 if it has no end there.
  size_t (*parse_csv_row)(std::string_view text, char delimiter, bool quoting, std::vector<CsvCell>& cells);
  std::unique_ptr<ParquetTable> (*open_parquet)(const std::string& path);
};

/// Refuses the file `name` where the build has no such library, and says how to get it.
const Tables& load_tables(std::string_view name);

}  // namespace wg::data
