#include <algorithm>
#include <cmath>
#include <numeric>

#include <widegrad/autograd/modes.h>
#include <widegrad/kernels/tuning.h>
#include <widegrad/nn/generate.h>

namespace wg::nn {
namespace {

void check_sampling(const Sampling& sampling) {
  WG_REQUIRE(sampling.temperature >= 0 && std::isfinite(sampling.temperature),
             "temperature has to be 0 or more, got {}", sampling.temperature);
  WG_REQUIRE(sampling.top_k >= 0, "top-k has to be 0 or more, got {}", sampling.top_k);
  WG_REQUIRE(sampling.top_p > 0 && sampling.top_p <= 1, "top-p has to be above 0 and at most 1, got {}",
             sampling.top_p);
}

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
  check_sampling(options.sampling);
  WG_REQUIRE(options.max_tokens >= 0 && options.window >= 0 && options.vocab_size >= 0,
             "generate: max_tokens, window and vocab_size have to be 0 or more, got {}, {} and {}",
             options.max_tokens, options.window, options.vocab_size);
  WG_REQUIRE(!prompt.empty(), "generate: the prompt needs at least one token");
  for (const int32_t id : prompt) {
    WG_REQUIRE(
        id >= 0 && id < model_.vocab_size(),
        "generate: the prompt holds id {}, outside the model's vocabulary of {}; use its own tokenizer", id,
        model_.vocab_size());
  }
  const auto capped = [](int64_t wish, int64_t most) { return wish == 0 ? most : std::min(wish, most); };
  const int64_t window = capped(options.window, model_.context_length());
  const int64_t choices = capped(options.vocab_size, model_.vocab_size());

  const NoGrad no_grad;
  const EvalScope eval(model_);
  // A loss function may generate, and what the layers report meanwhile is no part of its step.
  const wg::detail::ReportScope unheard({.muted = true});
  const kernels::detail::FleetingShapes every_pass_has_a_new_length;
  prompt = prompt.last(std::min(std::ssize(prompt), window));
  start_from(prompt, std::min(window, std::ssize(prompt) + std::min(options.max_tokens, window)));
  // A cache that stays empty makes every pass take the whole window.
  KvCache* const used_cache = options.use_cache && model_.supports_cache() ? &*cache_ : nullptr;
  if (used_cache == nullptr) cache_->truncate(reused_ = 0);
  std::vector<int32_t> made;
  const RandomKey key = RandomKey(options.seed).fork("generate");

  while (std::ssize(made) < options.max_tokens) {
    if (std::ssize(seen_) > window) {
      // Cached keys are bound to their positions. Dropping half at once pays for a new pass only now and
      // then.
      seen_.erase(seen_.begin(), seen_.end() - (window + 1) / 2);
      cache_->clear();
    }
    const std::vector<float> logits =
        next_token_logits(model_, std::span(seen_).subspan(cache_->length()), used_cache);
    const int32_t token = sample_token(std::span(logits).first(choices), options.sampling,
                                       key.bits(std::ssize(made)).word[0] * 0x1p-32);
    if (std::find(options.stop_ids.begin(), options.stop_ids.end(), token) != options.stop_ids.end()) break;
    seen_.push_back(token);
    made.push_back(token);
    if (options.on_token && !options.on_token(token)) break;
  }
  return made;
}

}  // namespace wg::nn
