// Records in Parquet. Only the columns that are wanted are read.
#include <widegrad/apps/data/readers/fields.h>
#include <widegrad/apps/data/readers/tables.h>
#include <widegrad/apps/data/unnamed_file.h>
#include <widegrad/core/format.h>

namespace wg::data {
namespace {

class ParquetRecords : public RecordReader {
 public:
  ParquetRecords(ByteStream& stream, const ReadOptions& options, std::filesystem::path path)
      : name_(stream.name()) {
    const Tables& tables = load_tables(name_);
    if (path.empty() || !stream.compression().empty()) path = copy_to_file(stream);
    bytes_ = copy_ ? stream.position() : InputFile(path).size();
    guarded([&] {
      table_ = tables.open_parquet(path);
      for (const auto& [name, other] : table_->columns()) {
        using Kind = Field::Kind;
        if (other != "null" && is_wanted(name, options)) wanted_.push_back(static_cast<int>(fields_.size()));
        fields_.push_back({name,
                           other.empty()     ? Kind::text
                           : other == "null" ? Kind::null
                                             : Kind::other,
                           other});
      }
    });
  }

  std::optional<Record> next() override {
    // With no column to read, every row has the fault of the first.
    if (row_ == table_->rows() || (row_ > 0 && wanted_.empty())) return std::nullopt;
    Record record = {++row_, fields_};
    size_t size = 0;
    for (const int column : wanted_) {
      std::optional<std::string_view> value;
      guarded([&] { value = table_->next(column); });
      size += value.value_or("").size();
      WG_REQUIRE(size <= kMaxRecordBytes, "{}: row {} has more than {} bytes of text, the limit; split it",
                 name_, row_, format_count(kMaxRecordBytes));
      Field& field = record.fields[column];
      if (value) (field.kind == Field::Kind::text ? field.value : field.json) = *value;
      if (!value) field = {field.key, Field::Kind::null, "null"};
    }
    return record;
  }
  int64_t position() const override {
    return row_ == table_->rows() ? bytes_ : static_cast<int64_t>(1.0 * bytes_ * row_ / table_->rows());
  }
  std::string_view unit() const override { return "row"; }

 private:
  /// Parquet is read from its end, which a stream cannot do.
  std::filesystem::path copy_to_file(ByteStream& stream) {
    copy_.emplace(std::filesystem::temp_directory_path());
    for (std::string block; !(block = stream.read()).empty();) copy_->append(as_bytes(block));
    return copy_->path();
  }

  template <class F>
  void guarded(const F& call) const {
    try {
      call();
    } catch (const std::exception& error) {
      const std::string_view cause = error.what();
      refuse("{}: {}cannot be read as Parquet ({}); {}", name_, row_ > 0 ? fmt::format("row {} ", row_) : "",
             excerpt(cause, 200),
             cause.find("Out of memory") != cause.npos
                 ? "its pages are past the limit of 1 GiB, so write it with smaller ones"
                 : "it is most likely damaged or cut short, so copy or download it again");
    }
  }

  std::string name_;
  std::optional<UnnamedFile> copy_;
  std::unique_ptr<ParquetTable> table_;
  std::vector<Field> fields_;  // as they are in every row, but for the wanted ones
  std::vector<int> wanted_;
  int64_t bytes_ = 0, row_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> read_parquet(ByteStream& stream, const ReadOptions& options,
                                           const std::filesystem::path& path) {
  return std::make_unique<ParquetRecords>(stream, options, path);
}

}  // namespace wg::data
