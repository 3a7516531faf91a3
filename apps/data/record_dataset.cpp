#include <algorithm>

#include <widegrad/apps/data/record_dataset.h>
#include <widegrad/kernels/softmax.h>

namespace wg::data {
namespace {

int64_t tokens_in_both(TokenRange a, TokenRange b) {
  return std::max<int64_t>(std::min(a.end, b.end) - std::max(a.begin, b.begin), 0);
}

int32_t* row_to_write(const Tensor& row, int64_t length) {
  WG_REQUIRE(row.device().is_cpu() && row.is_contiguous() && row.numel() == length,
             "a row of records needs contiguous int32[{}] on the CPU, got {}", length, describe(row));
  return row.mutable_data<int32_t>();
}

}  // namespace

RecordCounts& RecordCounts::operator+=(const RecordCounts& other) {
  using C = RecordCounts;
  for (const auto count :
       {&C::records, &C::cut, &C::dropped, &C::lost_targets, &C::rows, &C::places, &C::filled})
    this->*count += other.*count;
  return *this;
}

RecordDataset::RecordDataset(std::shared_ptr<const Corpus> corpus, const std::vector<Portion>& portions,
                             int64_t seq_len, bool shares_rows)
    : corpus_(std::move(corpus)), seq_len_(seq_len), row_length_(seq_len), shares_rows_(shares_rows) {
  WG_REQUIRE(seq_len <= INT32_MAX, "rows of records hold at most {} tokens, not {}", INT32_MAX, seq_len);
  for (const auto& [range, holds_records] : portions) {
    if (range.begin < range.end) holds_records ? add_records(range) : add_windows(range);
  }
  WG_REQUIRE(pieces_.size() < UINT32_MAX, "{} records are too many to pack; give --packing stream",
             pieces_.size());
  for (const Piece& piece : pieces_) counts_.filled += piece.length;
  pack();
  if (window_starts_.back() > 0 || pieces_.empty()) return;
  row_length_ = shares_rows_ ? std::min(seq_len_, counts_.filled)
                             : std::ranges::max(pieces_, {}, &Piece::length).length;
}

RecordDataset::Piece RecordDataset::piece_at(int64_t first, int64_t length) const {
  const TokenRange targets = {first + 1, first + 1 + length};
  int64_t scored = length;
  corpus_->visit(Mark::prompt, targets,
                 [&](TokenRange prompt) { scored -= tokens_in_both(prompt, targets); });
  return {first, static_cast<int32_t>(length), static_cast<int32_t>(scored)};
}

// One pass over the records and one over the prompts, each of which lies within a record.
void RecordDataset::add_records(TokenRange range) {
  const auto first = std::ssize(pieces_);
  corpus_->visit(Mark::record, range, [&](TokenRange record) {
    const int64_t targets = record.end - record.begin - 1;
    const auto kept = static_cast<int32_t>(std::min(targets, seq_len_));
    pieces_.push_back({record.begin, kept, kept});
    counts_.cut += targets > kept;
    counts_.lost_targets += targets - kept;
  });
  counts_.records += std::ssize(pieces_) - first;
  auto piece = pieces_.begin() + first;
  corpus_->visit(Mark::prompt, range, [&](TokenRange prompt) {
    while (piece + 1 != pieces_.end() && piece[1].first <= prompt.begin) ++piece;
    const int64_t end = piece->first + 1 + piece->length;
    piece->scored -= static_cast<int32_t>(tokens_in_both(prompt, {piece->first + 1, end}));
    counts_.lost_targets -= tokens_in_both(prompt, {end, range.end});
  });
  const auto dropped =
      std::remove_if(pieces_.begin() + first, pieces_.end(), [](const Piece& p) { return p.scored == 0; });
  counts_.dropped += pieces_.end() - dropped;
  pieces_.erase(dropped, pieces_.end());
}

void RecordDataset::add_windows(TokenRange range) {
  const int64_t targets = range.end - range.begin - 1, rest = targets % seq_len_;
  if (targets >= seq_len_) {
    window_runs_.push_back(range.begin);
    window_starts_.push_back(window_starts_.back() + targets / seq_len_);
    counts_.filled += targets - rest;
  }
  if (rest > 0) pieces_.push_back(piece_at(range.end - 1 - rest, rest));
}

// Each row in turn takes the longest piece that still fits, and of those the earliest: first-fit decreasing.
// Saved runs depend on these exact rows.
void RecordDataset::pack() {
  constexpr uint32_t kNone = UINT32_MAX;
  std::map<int64_t, uint32_t, std::greater<>> earliest;  // of those left, by length
  std::vector<uint32_t> next(pieces_.size());            // of the same length
  for (auto piece = static_cast<uint32_t>(pieces_.size()); piece-- > 0;)
    next[piece] = std::exchange(earliest.try_emplace(pieces_[piece].length, kNone).first->second, piece);
  order_.reserve(pieces_.size());
  while (!earliest.empty()) {
    int64_t room = seq_len_;
    for (auto fits = earliest.begin(); fits != earliest.end(); fits = earliest.lower_bound(room)) {
      order_.push_back(fits->second);
      room = shares_rows_ ? room - fits->first : 0;
      fits->second = next[fits->second];
      if (fits->second == kNone) earliest.erase(fits);
    }
    row_starts_.push_back(static_cast<uint32_t>(order_.size()));
  }
}

RecordCounts RecordDataset::counts() const {
  RecordCounts counts = counts_;
  counts.rows = size();
  counts.places = size() * row_length_;
  return counts;
}

std::vector<RecordDataset::Piece> RecordDataset::pieces_of(int64_t row) const {
  WG_REQUIRE(row >= 0 && row < size(), "row {} is outside a data set of {}", row, size());
  if (const int64_t window = row - packed_rows(); window >= 0) {
    const size_t run = std::ranges::upper_bound(window_starts_, window) - window_starts_.begin() - 1;
    return {piece_at(window_runs_[run] + (window - window_starts_[run]) * seq_len_, seq_len_)};
  }
  std::vector<Piece> pieces;
  for (uint32_t i = row_starts_[row]; i < row_starts_[row + 1]; ++i) pieces.push_back(pieces_[order_[i]]);
  return pieces;
}

ExampleLayout RecordDataset::layout() const {
  ExampleLayout layout = {{row_length_}, DType::int32, {row_length_}, DType::int32};
  if (shares_rows_) layout.fields[kDocumentsField] = {{row_length_}, DType::int32};
  return layout;
}

void RecordDataset::read(int64_t index, const Tensor& input, const Tensor& target) const {
  int32_t *inputs = row_to_write(input, row_length_), *targets = row_to_write(target, row_length_);
  std::fill_n(inputs, row_length_, 0);
  std::fill_n(targets, row_length_, kernels::kIgnoreTarget);
  std::vector<int32_t> ids;
  for (const Piece& piece : pieces_of(index)) {
    ids.resize(piece.length + 1);
    corpus_->read(piece.first, ids);
    inputs = std::copy_n(ids.begin(), piece.length, inputs);
    corpus_->visit(Mark::prompt, {piece.first, piece.first + std::ssize(ids)}, [&](TokenRange prompt) {
      std::fill(ids.begin() + std::max<int64_t>(prompt.begin - piece.first, 0),
                ids.begin() + std::min(prompt.end - piece.first, std::ssize(ids)), kernels::kIgnoreTarget);
    });
    targets = std::copy_n(ids.begin() + 1, piece.length, targets);
  }
}

void RecordDataset::read_fields(int64_t index, const Fields& fields) const {
  int32_t* documents = row_to_write(fields.at(kDocumentsField), row_length_);
  std::fill_n(documents, row_length_, 0);
  int32_t number = 0;
  for (const Piece& piece : pieces_of(index)) documents = std::fill_n(documents, piece.length, ++number);
}

int64_t RecordDataset::target_count(int64_t index) const {
  int64_t count = 0;
  for (const Piece& piece : pieces_of(index)) count += piece.scored;
  return count;
}

Fingerprint RecordDataset::fingerprint() const {
  Checksum rows;
  rows.add(std::as_bytes(std::span(pieces_)));
  rows.add(std::as_bytes(std::span(order_)));
  rows.add(std::as_bytes(std::span(window_runs_)));
  Fingerprint facts = {{"records", std::to_string(counts_.records)},
                       {"rows", fmt::format("{} ({})", size(), rows.hex())},
                       {"seq_len", std::to_string(row_length_)},
                       {"checksum", corpus_->checksum()}};
  if (!corpus_->text_checksum().empty()) facts["text_checksum"] = corpus_->text_checksum();
  return facts;
}

}  // namespace wg::data
