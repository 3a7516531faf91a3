#include <algorithm>

#include <widegrad/apps/data/rows.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/data/token_dataset.h>
#include <widegrad/apps/data/unnamed_file.h>
#include <widegrad/kernels/softmax.h>

namespace wg::data {
namespace {

/// The row's data, filled with `padding`.
int32_t* padded_row(const Tensor& row, int64_t length, int32_t padding) {
  WG_REQUIRE(row.device().is_cpu() && row.is_contiguous() && row.numel() == length,
             "TokenDataset: needs contiguous int32[{}] on the CPU, got {}", length, describe(row));
  auto* const data = row.mutable_data<int32_t>();
  std::fill_n(data, length, padding);
  return data;
}

}  // namespace

TokenDataset::TokenDataset(Rows rows) : rows_(std::make_shared<Rows>(std::move(rows))) {}

TokenDataset::TokenDataset(const std::vector<std::filesystem::path>& paths, const TokenOptions& options)
    : TokenDataset(Sources::all_of(name_paths(paths), find_sources(paths, {}, {}, false), options)) {}

TokenDataset TokenDataset::from_text(std::string_view text, const TokenOptions& options) {
  UnnamedFile copy;
  copy.append(as_bytes(text));
  const DataFile file = {
      .path = copy.path(), .format = FileFormat::text, .bytes = std::ssize(text), .label = "the text"};
  return Sources::all_of(file.label, {{file.label, {file}}}, options);
}

TokenSplit TokenDataset::split(const std::vector<std::filesystem::path>& train,
                               const std::vector<std::filesystem::path>& validation,
                               const TokenOptions& options) {
  const Sources sources(train, validation, options);
  WG_REQUIRE(sources.validation() != nullptr,
             "{}: is too small to hold out a tenth; add data or give validation paths", name_paths(train));
  return {dynamic_cast<const TokenDataset&>(sources.train()),
          dynamic_cast<const TokenDataset&>(*sources.validation())};
}

int64_t TokenDataset::tokens() const { return rows_->tokens(); }

int64_t TokenDataset::size() const { return rows_->size(); }

ExampleLayout TokenDataset::layout() const {
  const Shape row = {rows_->length()};
  ExampleLayout layout = {row, DType::int32, row, DType::int32};
  if (rows_->shares_rows()) layout.fields[kDocumentsField] = {row, DType::int32};
  return layout;
}

void TokenDataset::read(int64_t index, const Tensor& input, const Tensor& target) const {
  int32_t *inputs = padded_row(input, rows_->length(), 0),
          *targets = padded_row(target, rows_->length(), kernels::kIgnoreTarget);
  std::vector<int32_t> ids;
  for (const Piece& piece : rows_->pieces_of(index)) {
    const TokenRange range = {piece.first, piece.first + piece.length + 1};
    ids.resize(range.size());
    rows_->corpus().read(range.begin, ids);
    // In a stream, the padding starts after the last token.
    inputs = std::copy_n(ids.begin(),
                         rows_->is_stream() ? std::min(range.size(), rows_->length()) : piece.length, inputs);
    rows_->corpus().visit(Mark::prompt, range, [&](TokenRange prompt) {
      const TokenRange masked = prompt.within(range);
      std::fill_n(ids.begin() + (masked.begin - range.begin), masked.size(), kernels::kIgnoreTarget);
    });
    targets = std::copy_n(ids.begin() + 1, piece.length, targets);
    if (!rows_->is_paired()) continue;
    inputs += rows_->length() / 2 - piece.length;
    targets += rows_->length() / 2 - piece.length;
  }
}

void TokenDataset::read_fields(int64_t index, const Fields& fields) const {
  int32_t* documents = padded_row(fields.at(kDocumentsField), rows_->length(), 0);
  int32_t number = 0;
  for (const Piece& piece : rows_->pieces_of(index))
    documents = std::fill_n(documents, piece.length, ++number);
}

int64_t TokenDataset::target_count(int64_t index) const {
  int64_t count = 0;
  for (const Piece& piece : rows_->pieces_of(index)) count += piece.scored;
  return count;
}

Fingerprint TokenDataset::fingerprint() const { return rows_->fingerprint(); }

}  // namespace wg::data
