#include <algorithm>
#include <utility>

#include <widegrad/apps/data/rows.h>

namespace wg::data {

RecordCounts& RecordCounts::operator+=(const RecordCounts& other) {
  using C = RecordCounts;
  for (const auto count :
       {&C::records, &C::cut, &C::dropped, &C::lost_targets, &C::rows, &C::places, &C::filled})
    this->*count += other.*count;
  return *this;
}

int64_t tokens_in(std::span<const Portion> portions) {
  int64_t count = 0;
  for (const Portion& portion : portions) count += portion.range.size();
  return count;
}

Rows::Rows(std::shared_ptr<const Corpus> corpus, std::span<const Portion> portions, int64_t seq_len)
    : corpus_(std::move(corpus)), tokens_(tokens_in(portions)), seq_len_(seq_len), length_(seq_len) {
  WG_REQUIRE(seq_len <= INT32_MAX, "rows hold at most {} tokens, not {}", INT32_MAX, seq_len);
}

Rows Rows::stream(const Corpus& corpus, std::span<const Portion> portions, int64_t length, bool pads) {
  std::vector<TokenRange> ranges;
  for (const Portion& portion : portions) {
    if (ranges.empty() || ranges.back().end != portion.range.begin) ranges.push_back(portion.range);
    ranges.back().end = portion.range.end;
  }
  Rows rows(std::make_shared<Corpus>(corpus, ranges), portions, length);
  rows.is_stream_ = true;
  rows.add_windows(0, (rows.tokens_ - 1 + (pads ? length - 1 : 0)) / length);
  rows.facts_["tokens"] = std::to_string(rows.tokens_);
  if (rows.size() * length >= rows.tokens_) rows.facts_["last_window"] = "padded";
  // The same tokens, divided among the sources in another way, give other tenths.
  std::vector<int64_t> split;
  for (const TokenRange range : ranges) split.insert(split.end(), {range.begin, range.size()});
  if (ranges.size() > 1) rows.facts_["split"] = checksum(std::as_bytes(std::span(split)));
  return rows;
}

Rows Rows::packed(std::shared_ptr<const Corpus> corpus, std::span<const Portion> portions, int64_t seq_len,
                  bool shares_rows, int64_t most_pieces) {
  Rows rows(std::move(corpus), portions, seq_len);
  rows.shares_rows_ = shares_rows;
  for (const auto& [range, holds_records] : portions) {
    if (holds_records) {
      rows.add_records(range);
      continue;
    }
    const int64_t targets = range.size() - 1, rest = targets % seq_len;
    if (targets >= seq_len) rows.add_windows(range.begin, targets / seq_len);
    if (rest > 0) rows.pieces_.push_back(rows.piece_at(range.end - 1 - rest, rest));
  }
  rows.pack(shares_rows ? most_pieces : 1);
  rows.note_rows();
  return rows;
}

Rows Rows::paired(std::shared_ptr<const Corpus> corpus, std::span<const Portion> portions, int64_t seq_len) {
  Rows rows(std::move(corpus), portions, seq_len);
  rows.is_paired_ = true;
  rows.length_ = 0;
  for (const Portion& portion : portions) rows.add_records(portion.range);
  WG_REQUIRE(rows.pieces_.size() < UINT32_MAX, "{} pairs are too many", rows.pieces_.size() / 2);
  for (const Piece& piece : rows.pieces_) {
    rows.order_.push_back(static_cast<uint32_t>(rows.order_.size()));
    if (rows.order_.size() % 2 == 0) rows.row_starts_.push_back(rows.order_.back() + 1);
    rows.counts_.filled += piece.length;
    rows.length_ = std::max<int64_t>(rows.length_, 2 * int64_t{piece.length});
  }
  rows.note_rows();
  return rows;
}

void Rows::note_rows() {
  Checksum sum;
  sum.add(std::as_bytes(std::span(pieces_)));
  sum.add(std::as_bytes(std::span(order_)));
  sum.add(std::as_bytes(std::span(window_runs_)));
  facts_ = {{"records", std::to_string(counts_.records)},
            {"rows", fmt::format("{} ({})", size(), sum.hex())}};
}

Piece Rows::piece_at(int64_t first, int64_t length) const {
  const int64_t scored = length - corpus_->prompt_tokens({first + 1, first + 1 + length});
  return {first, static_cast<int32_t>(length), static_cast<int32_t>(scored)};
}

// One pass over the records and one over the prompts, each of which lies within a record.
void Rows::add_records(TokenRange range) {
  const auto first = std::ssize(pieces_);
  corpus_->visit_sequences(range, [&](TokenRange record) {
    const int64_t targets = record.size() - 1;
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
    piece->scored -= static_cast<int32_t>(prompt.within({piece->first + 1, end}).size());
    counts_.lost_targets -= prompt.within({end, range.end}).size();
  });
  for (auto side = pieces_.begin() + first; is_paired_ && pieces_.end() - side > 1; side += 2) {
    if (side[0].scored == 0 || side[1].scored == 0) side[0].scored = side[1].scored = 0;
  }
  const auto dropped =
      std::remove_if(pieces_.begin() + first, pieces_.end(), [](const Piece& p) { return p.scored == 0; });
  counts_.dropped += pieces_.end() - dropped;
  pieces_.erase(dropped, pieces_.end());
}

void Rows::add_windows(int64_t first, int64_t count) {
  window_runs_.push_back(first);
  window_starts_.push_back(window_starts_.back() + count);
  counts_.filled += count * seq_len_;
}

// Each row in turn takes the longest piece that still fits, and of those the earliest: first-fit decreasing.
void Rows::pack(int64_t most_pieces) {
  constexpr uint32_t kNone = UINT32_MAX;
  WG_REQUIRE(pieces_.size() < kNone, "{} records are too many to pack; give --packing stream",
             pieces_.size());
  std::map<int64_t, uint32_t, std::greater<>> earliest;  // of those left, by length
  std::vector<uint32_t> next(pieces_.size());            // of the same length
  for (auto piece = static_cast<uint32_t>(pieces_.size()); piece-- > 0;)
    next[piece] = std::exchange(earliest.try_emplace(pieces_[piece].length, kNone).first->second, piece);
  order_.reserve(pieces_.size());
  while (!earliest.empty()) {
    int64_t room = seq_len_, pieces = 0;
    for (auto fits = earliest.begin(); fits != earliest.end(); fits = earliest.lower_bound(room)) {
      order_.push_back(fits->second);
      room = ++pieces < most_pieces ? room - fits->first : 0;
      fits->second = next[fits->second];
      if (fits->second == kNone) earliest.erase(fits);
    }
    row_starts_.push_back(static_cast<uint32_t>(order_.size()));
  }
  for (const Piece& piece : pieces_) counts_.filled += piece.length;
  if (window_starts_.back() > 0 || pieces_.empty()) return;
  length_ = shares_rows_ ? std::min(seq_len_, counts_.filled)
                         : std::ranges::max(pieces_, {}, &Piece::length).length;
}

RecordCounts Rows::counts() const {
  RecordCounts counts = counts_;
  counts.rows = size();
  counts.places = size() * length_;
  return counts;
}

std::vector<Piece> Rows::pieces_of(int64_t row) const {
  WG_REQUIRE(row >= 0 && row < size(), "row {} is outside a data set of {}", row, size());
  if (const int64_t window = row - packed_rows(); window >= 0) {
    const size_t run = std::ranges::upper_bound(window_starts_, window) - window_starts_.begin() - 1;
    const int64_t first = window_runs_[run] + (window - window_starts_[run]) * seq_len_;
    return {piece_at(first, std::min(seq_len_, corpus_->size() - 1 - first))};
  }
  std::vector<Piece> pieces;
  for (uint32_t i = row_starts_[row]; i < row_starts_[row + 1]; ++i) pieces.push_back(pieces_[order_[i]]);
  return pieces;
}

Fingerprint Rows::fingerprint() const {
  Fingerprint facts = facts_;
  facts["seq_len"] = std::to_string(length_);
  facts.merge(corpus_->checksums());
  return facts;
}

}  // namespace wg::data
