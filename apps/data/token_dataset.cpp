#include <algorithm>

#include <widegrad/apps/data/corpus.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/data/token_dataset.h>
#include <widegrad/kernels/softmax.h>

namespace wg::data {
namespace {

template <class Source>
std::shared_ptr<const Corpus> open_corpus(const Source& source, const TokenOptions& options) {
  WG_REQUIRE(options.seq_len > 0, "the sequence length must be at least 1, not {}", options.seq_len);
  const int64_t vocab_size = options.vocab_size > 0 ? options.vocab_size : options.tokenizer.vocab_size();
  return std::make_shared<Corpus>(source, options.tokenizer, vocab_size);
}

}  // namespace

TokenDataset::TokenDataset(const std::vector<std::filesystem::path>& paths, const TokenOptions& options)
    : TokenDataset(open_corpus(find_data_files(paths), options), options.seq_len, name_paths(paths)) {}

TokenDataset::TokenDataset(const std::shared_ptr<const Corpus>& corpus, int64_t seq_len,
                           std::string_view name)
    : TokenDataset(corpus, {{0, corpus->size()}}, seq_len, false) {
  WG_REQUIRE(tokens() > 0, "{}: is empty: it has no tokens", name);
  WG_REQUIRE(tokens() > seq_len,
             "{}: has {} tokens, too few for one window of {} + 1; add data or lower --seq-len", name,
             tokens(), seq_len);
}

TokenDataset::TokenDataset(std::shared_ptr<const Corpus> corpus, const std::vector<Stretch>& stretches,
                           int64_t seq_len, bool pads)
    : corpus_(std::move(corpus)), seq_len_(seq_len), pads_(pads) {
  for (const Stretch stretch : stretches) {
    if (stretch.count == 0) continue;
    if (stretches_.empty() || stretches_.back().first + stretches_.back().count != stretch.first) {
      stretches_.push_back({stretch.first, 0});
      starts_.push_back(tokens());
    }
    stretches_.back().count += stretch.count;
    starts_.back() += stretch.count;
  }
}

TokenDataset TokenDataset::from_text(std::string_view text, const TokenOptions& options) {
  return {open_corpus(text, options), options.seq_len, "the text"};
}

TokenSplit TokenDataset::split(const std::vector<std::filesystem::path>& train,
                               const std::vector<std::filesystem::path>& validation,
                               const TokenOptions& options) {
  if (!validation.empty()) {
    const std::vector<DataFile> held_out = find_data_files(validation),
                                rest = find_data_files(train, held_out);
    return {{open_corpus(rest, options), options.seq_len, name_paths(train)},
            {open_corpus(held_out, options), options.seq_len, name_paths(validation)}};
  }
  const TokenDataset all(train, options);
  const int64_t tenth = all.tokens() / 10;
  WG_REQUIRE(tenth > options.seq_len,
             "{}: has {} tokens, so the tenth held out for validation is too few for one window of {} + 1; "
             "add data, "
             "lower --seq-len or give --val",
             name_paths(train), all.tokens(), options.seq_len);
  const int64_t rest = all.tokens() - tenth;
  return {{all.corpus_, {{0, rest}}, options.seq_len, false},
          {all.corpus_, {{rest, tenth}}, options.seq_len, false}};
}

void TokenDataset::visit_stretches(int64_t first, int64_t count,
                                   const std::function<void(Stretch, int64_t)>& visit) const {
  size_t number = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
  for (int64_t done = 0; done < count && number < stretches_.size(); ++number) {
    const int64_t skipped = first + done - starts_[number];
    const int64_t taken = std::min(count - done, stretches_[number].count - skipped);
    visit({stretches_[number].first + skipped, taken}, done);
    done += taken;
  }
}

ExampleLayout TokenDataset::layout() const { return {{seq_len_}, DType::int32, {seq_len_}, DType::int32}; }

void TokenDataset::read(int64_t index, const Tensor& input, const Tensor& target) const {
  WG_REQUIRE(index >= 0 && index < size(), "window {} is outside a data set of {}", index, size());
  for (const Tensor& row : {input, target}) {
    WG_REQUIRE(row.device().is_cpu() && row.is_contiguous() && row.numel() == seq_len_,
               "TokenDataset: needs contiguous int32[{}] on the CPU, got {}", seq_len_, describe(row));
  }
  // Padding is id 0, and is no target.
  std::vector<int32_t> window(seq_len_ + 1), targets(seq_len_ + 1, kernels::kIgnoreTarget);
  visit_stretches(index * seq_len_, seq_len_ + 1, [&](Stretch stretch, int64_t offset) {
    const auto [first, count] = stretch;
    corpus_->read(first, std::span(window).subspan(offset, count));
    const auto own = targets.begin() + offset;
    std::copy_n(window.begin() + offset, count, own);
    for (const TokenRange& prompt : corpus_->prompts_in({first, first + count})) {
      std::fill(own + std::max<int64_t>(prompt.begin - first, 0), own + std::min(prompt.end - first, count),
                kernels::kIgnoreTarget);
    }
  });
  std::copy_n(window.begin(), seq_len_, input.mutable_data<int32_t>());
  std::copy_n(targets.begin() + 1, seq_len_, target.mutable_data<int32_t>());
}

int64_t TokenDataset::target_count(int64_t index) const {
  int64_t count = 0;
  visit_stretches(index * seq_len_ + 1, seq_len_, [&](Stretch stretch, int64_t /*offset*/) {
    const int64_t first = stretch.first, last = first + stretch.count;
    count += stretch.count;
    for (const TokenRange& prompt : corpus_->prompts_in({first, last})) {
      count -= std::min(prompt.end, last) - std::max(prompt.begin, first);
    }
  });
  return count;
}

Fingerprint TokenDataset::fingerprint() const {
  Fingerprint facts = {{"tokens", std::to_string(tokens())},
                       {"seq_len", std::to_string(seq_len_)},
                       {"checksum", corpus_->checksum()}};
  if (!corpus_->text_checksum().empty()) facts["text_checksum"] = corpus_->text_checksum();
  if (size() * seq_len_ >= tokens()) facts["last_window"] = "padded";
  // The same tokens, divided among the sources in another way, give other tenths.
  if (stretches_.size() > 1) facts["split"] = checksum(std::as_bytes(std::span(stretches_)));
  return facts;
}

}  // namespace wg::data
