// libwidegrad_tables.so: rows of CSV and columns of Parquet, through Apache Arrow.
#include <stdexcept>

#include <arrow/array/array_base.h>
#include <arrow/chunked_array.h>
#include <arrow/csv/parser.h>
#include <arrow/memory_pool.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/column_reader.h>
#include <parquet/file_reader.h>
#include <rapidjson/writer.h>

#include <widegrad/apps/data/readers/tables.h>

namespace wg::data {
namespace {

constexpr int64_t kMaxArrowBytes = int64_t{1} << 30;
constexpr int kMaxCsvColumns = 100'000;

/// Arrow's default allocator reserves more addresses than a job's limit on memory may allow.
arrow::CappedMemoryPool capped_pool() { return {arrow::system_memory_pool(), kMaxArrowBytes}; }

// A parser for each row takes rows of any width, such as a title, and says where each ends.
size_t parse_csv_row(std::string_view text, char delimiter, bool quoting, std::vector<CsvCell>& cells) {
  arrow::csv::ParseOptions options;
  options.delimiter = delimiter;
  options.quoting = quoting;
  options.newlines_in_values = true;
  options.ignore_empty_lines = false;
  arrow::CappedMemoryPool pool = capped_pool();
  arrow::csv::BlockParser parser(&pool, options, /*num_cols=*/-1, /*first_row=*/-1, /*max_num_rows=*/1);
  uint32_t size = 0;
  const arrow::Status status = parser.Parse(text, &size);
  cells.clear();
  if (status.IsInvalid()) return 0;  // it has no whole row to count the columns in
  PARQUET_THROW_NOT_OK(status);
  if (parser.num_cols() > kMaxCsvColumns)
    throw std::length_error("it has more than " + std::to_string(kMaxCsvColumns) + " cells, the limit");
  PARQUET_THROW_NOT_OK(
      parser.VisitLastRow([&](const uint8_t* bytes, uint32_t length, bool quoted, bool /*missing*/) {
        cells.push_back({{reinterpret_cast<const char*>(bytes), length}, quoted});
        return arrow::Status::OK();
      }));
  return size;
}

using JsonWriter = rapidjson::Writer<rapidjson::StringBuffer>;

void write_json(const arrow::Scalar& value, JsonWriter& out) {
  const arrow::Type::type type = value.type->id();
  if (!value.is_valid) {
    out.Null();
  } else if (const auto* list = dynamic_cast<const arrow::BaseListScalar*>(&value)) {
    out.StartArray();
    for (int64_t i = 0; i < list->value->length(); ++i) {
      PARQUET_ASSIGN_OR_THROW(const auto element, list->value->GetScalar(i));
      write_json(*element, out);
    }
    out.EndArray();
  } else if (const auto* members = dynamic_cast<const arrow::StructScalar*>(&value)) {
    out.StartObject();
    for (int i = 0; i < value.type->num_fields(); ++i) {
      // All rows have the same keys, so a null stands for one that this row lacked.
      if (!members->value[i]->is_valid) continue;
      out.Key(value.type->field(i)->name().c_str());
      write_json(*members->value[i], out);
    }
    out.EndObject();
  } else if (const auto* coded = dynamic_cast<const arrow::DictionaryScalar*>(&value)) {
    PARQUET_ASSIGN_OR_THROW(const auto plain, coded->GetEncodedValue());
    write_json(*plain, out);
  } else if (const auto* wrapped = dynamic_cast<const arrow::ExtensionScalar*>(&value)) {
    const auto* const text = dynamic_cast<const arrow::BaseBinaryScalar*>(wrapped->value.get());
    if (text == nullptr ||
        static_cast<const arrow::ExtensionType&>(*value.type).extension_name() != "arrow.json")
      return write_json(*wrapped->value, out);
    out.RawValue(text->view().data(), text->view().size(), rapidjson::kObjectType);
  } else if (const auto* bytes = dynamic_cast<const arrow::BaseBinaryScalar*>(&value)) {
    out.String(bytes->view().data(), bytes->view().size());
  } else if (const std::string text = value.ToString();
             type == arrow::Type::BOOL || arrow::is_numeric(type)) {
    text.ends_with("nan") || text.ends_with("inf")
        ? out.Null()
        : out.RawValue(text.data(), text.size(), rapidjson::kNumberType);
  } else {
    out.String(text.c_str());
  }
}

/// A column of lists, objects or numbers, a row at a time.
class JsonColumn {
 public:
  JsonColumn(parquet::arrow::FileReader& file, int column) {
    PARQUET_THROW_NOT_OK(file.GetColumn(column, &reader_));
  }

  std::optional<std::string_view> next() {
    std::shared_ptr<arrow::ChunkedArray> row;
    PARQUET_THROW_NOT_OK(reader_->NextBatch(1, &row));
    if (!row || row->length() != 1)
      throw std::runtime_error("a column has fewer values than the table has rows");
    PARQUET_THROW_NOT_OK(row->ValidateFull());
    PARQUET_ASSIGN_OR_THROW(const auto value, row->GetScalar(0));
    if (!value->is_valid) return std::nullopt;
    text_.Clear();
    JsonWriter out(text_);
    write_json(*value, out);
    return std::string_view(text_.GetString(), text_.GetSize());
  }

 private:
  std::unique_ptr<parquet::arrow::ColumnReader> reader_;
  rapidjson::StringBuffer text_;
};

/// Holds one page of each column that is read, however large a row group is.
class ArrowParquet : public ParquetTable {
 public:
  explicit ArrowParquet(const std::string& path) {
    parquet::ReaderProperties properties(&pool_);
    properties.enable_buffered_stream();
    properties.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties nested;
    nested.set_pre_buffer(false);
    PARQUET_ASSIGN_OR_THROW(
        file_,
        parquet::arrow::FileReader::Make(
            &pool_, parquet::ParquetFileReader::OpenFile(path, /*memory_map=*/false, properties), nested));
    metadata_ = file_->parquet_reader()->metadata();
    cursors_.resize(metadata_->schema()->group_node()->field_count());
    int64_t counted = 0;
    for (int group = 0; group < metadata_->num_row_groups(); ++group) {
      const int64_t count = metadata_->RowGroup(group)->num_rows();
      if (count < 0 || count > rows() - counted) throw std::runtime_error("it has more rows than it says");
      counted += count;
    }
    if (counted != rows()) throw std::runtime_error("it has fewer rows than it says");
    const std::vector<ParquetColumn> kinds = ArrowParquet::columns();
    for (size_t i = 0; i < kinds.size(); ++i) cursors_[i].holds_text = kinds[i].other.empty();
  }

  std::vector<ParquetColumn> columns() const override {
    std::vector<ParquetColumn> found;
    for (size_t i = 0; i < cursors_.size(); ++i) {
      const parquet::schema::Node& node = top_node(static_cast<int>(i));
      const parquet::LogicalType& type = *node.logical_type();
      const auto is_bytes = [&] {
        return static_cast<const parquet::schema::PrimitiveNode&>(node).physical_type() ==
               parquet::Type::BYTE_ARRAY;
      };
      found.push_back({node.name(), type.is_list() || node.is_repeated() ? "a list"
                                    : node.is_group()                    ? "an object"
                                    : type.is_null()                     ? "null"
                                    : is_bytes() && !type.is_decimal()   ? ""
                                                                         : "a number or another type"});
    }
    return found;
  }

  int64_t rows() const override { return metadata_->num_rows(); }

  std::optional<std::string_view> next(int column) override {
    Cursor& cursor = cursors_[column];
    if (!cursor.holds_text) {
      if (!cursor.json) cursor.json = std::make_unique<JsonColumn>(*file_, column);
      return cursor.json->next();
    }
    while (cursor.left == 0) {
      const auto group = file_->parquet_reader()->RowGroup(cursor.group++);
      cursor.left = group->metadata()->num_rows();
      if (cursor.left > 0) cursor.reader = group->Column(metadata_->schema()->ColumnIndex(top_node(column)));
    }
    --cursor.left;
    int16_t defined = 0;
    int64_t values = 0;
    parquet::ByteArray value;
    auto& reader = static_cast<parquet::ByteArrayReader&>(*cursor.reader);
    if (reader.ReadBatch(1, &defined, nullptr, &value, &values) != 1)
      throw std::runtime_error("a column has fewer values than the table has rows");
    if (values == 0) return std::nullopt;
    return std::string_view(reinterpret_cast<const char*>(value.ptr), value.len);
  }

 private:
  struct Cursor {
    int group = 0;     // the next one
    int64_t left = 0;  // rows in this one
    std::shared_ptr<parquet::ColumnReader> reader;
    bool holds_text = true;
    std::unique_ptr<JsonColumn> json;  // in place of the reader, where it does not
  };

  const parquet::schema::Node& top_node(int column) const {
    return *metadata_->schema()->group_node()->field(column);
  }

  arrow::CappedMemoryPool pool_ = capped_pool();
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<Cursor> cursors_;
};

std::unique_ptr<ParquetTable> open_parquet(const std::string& path) {
  return std::make_unique<ArrowParquet>(path);
}

}  // namespace
}  // namespace wg::data

extern "C" const wg::data::Tables widegrad_tables = {wg::data::parse_csv_row, wg::data::open_parquet};
