#include <algorithm>
#include <cmath>
#include <numeric>

#include <widegrad/nn/drawing.h>

namespace wg::nn {
namespace {

void check_sampling(const Sampling& sampling) {
  WG_REQUIRE(sampling.temperature >= 0 && std::isfinite(sampling.temperature),
             "temperature has to be 0 or more, got {}", sampling.temperature);
  WG_REQUIRE(sampling.top_k >= 0, "top-k has to be 0 or more, got {}", sampling.top_k);
  WG_REQUIRE(sampling.top_p > 0 && sampling.top_p <= 1, "top-p has to be above 0 and at most 1, got {}",
             sampling.top_p);
}

int64_t capped(int64_t wish, int64_t most) { return wish == 0 ? most : std::min(wish, most); }

/// The logits for the token after `tokens`, which follow those in the cache if there is one.
std::vector<float> next_token_logits(LanguageModel& model, std::span<const int32_t> tokens, KvCache* cache) {
  const Tensor ids = Tensor::from_bytes(std::as_bytes(tokens), DType::int32, {1, std::ssize(tokens)},
                                        DType::int32, model.device());
  return model.next_logits(ids, cache).to_vector();
}

}  // namespace

int32_t sample_token(std::span<const float> logits, const Sampling& sampling, double uniform) {
  check_sampling(sampling);
  WG_REQUIRE(!logits.empty(), "sample_token: there are no logits");
  const auto best = std::max_element(logits.begin(), logits.end());
  WG_ENSURE(std::isfinite(*best) && std::ranges::none_of(logits, [](float x) { return std::isnan(x); }),
            "cannot sample: the logits hold a NaN or an infinity, so the weights are damaged or overflow");
  if (sampling.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto likelier = [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(ids)) {
    std::partial_sort(ids.begin(), ids.begin() + sampling.top_k, ids.end(), likelier);
    ids.resize(sampling.top_k);
  } else if (sampling.top_p < 1) {
    std::sort(ids.begin(), ids.end(), likelier);
  }

  std::vector<double> sums(ids.size());
  double sum = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    sums[i] = sum += std::exp((double{logits[ids[i]]} - *best) / sampling.temperature);
  }
  const auto last = std::lower_bound(sums.begin(), sums.end(), sampling.top_p * sum);
  return ids[std::upper_bound(sums.begin(), last, uniform * *last) - sums.begin()];
}

std::vector<int32_t> generate(LanguageModel& model, std::span<const int32_t> prompt,
                              const GenerateOptions& options) {
  return Generator(model).generate(prompt, options);
}

void Generator::start_from(std::span<const int32_t> prompt, int64_t capacity) {
  if (!cache_) cache_.emplace(capacity);
  cache_->reserve(capacity);
  const int64_t shared = std::ranges::mismatch(prompt, seen_).in1 - prompt.begin();
  reused_ = std::min({shared, cache_->length(), std::ssize(prompt) - 1});
  cache_->truncate(reused_);
  if (cache_->replays()) cache_->truncate(reused_ = 0);  // one pass then takes the whole prompt
  seen_.assign(prompt.begin(), prompt.end());
}

std::vector<int32_t> Generator::generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
  const detail::Drawing drawing(model_, options);
  prompt = drawing.seen_of(prompt);
  start_from(prompt, drawing.capacity_for(std::ssize(prompt)));
  // A cache that stays empty makes every pass take the whole window.
  KvCache* const used_cache = options.use_cache && model_.supports_cache() ? &*cache_ : nullptr;
  if (used_cache == nullptr) cache_->truncate(reused_ = 0);
  std::vector<int32_t> made;

  while (std::ssize(made) < options.max_tokens) {
    if (std::ssize(seen_) > drawing.window()) {
      drawing.shorten(seen_);
      cache_->clear();
    }
    const std::optional<int32_t> token =
        drawing.draw(next_token_logits(model_, std::span(seen_).subspan(cache_->length()), used_cache),
                     options.seed, std::ssize(made));
    if (!token) break;
    seen_.push_back(*token);
    made.push_back(*token);
    if (options.on_token && !options.on_token(*token)) break;
  }
  return made;
}

detail::Drawing::Drawing(LanguageModel& model, const GenerateOptions& options)
    : options_(options),
      vocab_size_(model.vocab_size()),
      window_(capped(options.window, model.context_length())),
      choices_(capped(options.vocab_size, vocab_size_)),
      eval_(model) {
  check_sampling(options.sampling);
  WG_REQUIRE(options.max_tokens >= 0 && options.window >= 0 && options.vocab_size >= 0,
             "generate: max_tokens, window and vocab_size have to be 0 or more, got {}, {} and {}",
             options.max_tokens, options.window, options.vocab_size);
}

std::span<const int32_t> detail::Drawing::seen_of(std::span<const int32_t> prompt) const {
  WG_REQUIRE(!prompt.empty(), "generate: the prompt needs at least one token");
  for (const int32_t id : prompt) {
    WG_REQUIRE(
        id >= 0 && id < vocab_size_,
        "generate: the prompt holds id {}, outside the model's vocabulary of {}; use its own tokenizer", id,
        vocab_size_);
  }
  return prompt.last(std::min(std::ssize(prompt), window_));
}

int64_t detail::Drawing::capacity_for(int64_t prompt) const {
  return std::min(window_, prompt + std::min(options_.max_tokens, window_));
}

void detail::Drawing::shorten(std::vector<int32_t>& seen) const {
  seen.erase(seen.begin(), seen.end() - (window_ + 1) / 2);
}

std::optional<int32_t> detail::Drawing::draw(std::span<const float> logits, uint64_t seed,
                                             int64_t number) const {
  const double uniform = RandomKey(seed).fork("generate").bits(number).word[0] * 0x1p-32;
  const int32_t token = sample_token(logits.first(choices_), options_.sampling, uniform);
  return std::ranges::count(options_.stop_ids, token) > 0 ? std::nullopt : std::optional(token);
}

}  // namespace wg::nn
