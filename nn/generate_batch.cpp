// generate_batch(). All texts of a batch are at the same position, so nothing is padded, and any layer that
// honours a cache will do. A text whose prompt goes further than the others' is fed it while they draw.
#include <algorithm>

#include <widegrad/nn/drawing.h>

namespace wg::nn {
namespace {

/// A pass over more tokens than this gets no faster, and takes more memory.
constexpr int64_t kAmpleBatchTokens = 2048;

struct BatchText {
  std::vector<int32_t> seen;
  uint64_t seed;
  std::vector<int32_t>* made;
};

class TextBatch {
 public:
  /// The texts are in order of their length.
  TextBatch(LanguageModel& model, const detail::Drawing& drawing, std::vector<BatchText> texts)
      : model_(model),
        drawing_(drawing),
        texts_(std::move(texts)),
        cache_(drawing.capacity_for(std::ssize(texts_.back().seen))) {
    run_shared_start();
  }

  int64_t size() const { return std::ssize(texts_); }

  /// Draws a token for each of the shortest texts, and drops those that end.
  void step(int64_t max_tokens) {
    if (shortest() > drawing_.window()) {
      for (BatchText& text : texts_) drawing_.shorten(text.seen);
      cache_.clear();
    }
    const int64_t end = shortest(), stride = std::max<int64_t>(kAmpleBatchTokens / size(), 1);
    while (end - cache_.length() > stride) model_.hidden(tokens(cache_.length() + stride, size()), &cache_);
    std::vector<int32_t> rows;
    for (int32_t row = 0; row < size(); ++row)
      if (std::ssize(texts_[row].seen) == end) rows.push_back(row);
    const Tensor index = Tensor::from_vector(rows, {std::ssize(rows)}, DType::int32, model_.device());
    const Tensor logits = model_.next_logits(tokens(end, size()), &cache_, index).to({});
    // From the last, so that a text which moves has had its turn.
    for (int64_t i = std::ssize(rows) - 1; i >= 0; --i) {
      BatchText& text = texts_[rows[i]];
      const std::span own(logits.select(0, i).data<float>(), logits.size(1));
      const std::optional<int32_t> token = drawing_.draw(own, text.seed, std::ssize(*text.made));
      if (token) {
        text.seen.push_back(*token);
        text.made->push_back(*token);
      }
      if (token && std::ssize(*text.made) < max_tokens) continue;
      std::swap(text, texts_.back());
      texts_.pop_back();
      cache_.drop_row(rows[i]);
    }
  }

 private:
  int64_t shortest() const {
    int64_t length = INT64_MAX;
    for (const BatchText& text : texts_) length = std::min(length, std::ssize(text.seen));
    return length;
  }

  /// Of the first `rows` texts, from where the cache ends.
  Tensor tokens(int64_t end, int64_t rows) const {
    std::vector<int32_t> ids;
    for (const BatchText& text : std::span(texts_).first(rows))
      ids.insert(ids.end(), text.seen.begin() + cache_.length(), text.seen.begin() + end);
    return Tensor::from_vector(ids, {rows, end - cache_.length()}, DType::int32, model_.device());
  }

  /// What all prompts begin with, such as a system message, is run once.
  void run_shared_start() {
    const std::vector<int32_t>& first = texts_[0].seen;
    int64_t shared = std::ssize(first) - 1;
    for (const BatchText& text : texts_)
      shared = std::min(shared, std::ranges::mismatch(first, text.seen).in1 - first.begin());
    if (shared == 0 || size() == 1) return;
    model_.hidden(tokens(shared, 1), &cache_);
    cache_.repeat(size());
  }

  LanguageModel& model_;
  const detail::Drawing& drawing_;
  std::vector<BatchText> texts_;
  KvCache cache_;
};

/// What the cache takes for a text: an amount for each token, and one for any states.
struct CacheCost {
  int64_t per_token, fixed;
};

/// None unless the model has a cache in which texts can be told apart.
std::optional<CacheCost> measure_cache(LanguageModel& model) {
  constexpr int64_t kRows = 7;  // no size that a state has for another reason
  if (!model.supports_cache()) return {};
  const auto bytes = [&](int64_t capacity) {
    KvCache cache(capacity);
    model.hidden(Tensor::zeros({kRows, 1}, DType::int32, model.device()), &cache);
    return cache.bytes_per_row(kRows);
  };
  const std::optional<int64_t> one = bytes(1), two = bytes(2);
  if (!one || !two) return {};
  return CacheCost{*two - *one, 2 * *one - *two};
}

}  // namespace

std::vector<std::vector<int32_t>> generate_batch(LanguageModel& model,
                                                 const std::vector<std::vector<int32_t>>& prompts,
                                                 const GenerateOptions& options, const BatchOptions& batch) {
  WG_REQUIRE(batch.most_texts >= 1, "generate_batch: most_texts has to be at least 1, got {}",
             batch.most_texts);
  const detail::Drawing drawing(model, options);
  std::vector<std::vector<int32_t>> made(prompts.size());
  std::vector<BatchText> texts;
  for (size_t i = 0; i < prompts.size(); ++i) {
    const std::span<const int32_t> seen = drawing.seen_of(prompts[i]);
    texts.push_back({{seen.begin(), seen.end()}, options.seed + i, &made[i]});
  }
  if (options.max_tokens == 0) return made;
  std::ranges::stable_sort(texts, {}, [](const BatchText& text) { return text.seen.size(); });
  const bool batches = options.use_cache && batch.most_texts > 1 && texts.size() > 1;
  const std::optional<CacheCost> cost = batches ? measure_cache(model) : std::nullopt;
  const auto report = [&](int64_t done) {
    if (batch.on_progress) batch.on_progress(done);
  };

  for (int64_t first = 0, end = 1; first < std::ssize(texts); first = end++) {
    if (!cost) {
      GenerateOptions own = options;
      own.seed = texts[first].seed;
      own.on_token = {};
      *texts[first].made = generate(model, texts[first].seen, own);
      report(end);
      continue;
    }
    const auto bytes_up_to = [&](int64_t last) {
      return (last - first + 1) *
             (cost->fixed + cost->per_token * drawing.capacity_for(std::ssize(texts[last].seen)));
    };
    while (end < std::ssize(texts) && end - first < batch.most_texts && bytes_up_to(end) <= batch.most_bytes)
      ++end;
    TextBatch running(model, drawing, {texts.begin() + first, texts.begin() + end});
    for (int64_t left = running.size(); left > 0; left = running.size()) {
      running.step(options.max_tokens);
      if (running.size() < left) report(end - running.size());
    }
  }
  return made;
}

}  // namespace wg::nn
