// Generating token ids from a language model.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include <widegrad/nn/gpt.h>

namespace wg::nn {

/// The three filters apply in this order.
struct Sampling {
  double temperature = 1;  ///< 0 always takes the likeliest token.
  int64_t top_k = 0;       ///< Keeps this many of the likeliest tokens; 0 keeps all.
  double top_p = 1;        ///< Keeps the fewest likeliest tokens whose probabilities reach this sum.
};

/// Picks an index of `logits`, given a `uniform` number in [0, 1).
int32_t sample_token(std::span<const float> logits, const Sampling& sampling, double uniform);

struct GenerateOptions {
  int64_t max_tokens = 256;
  Sampling sampling;
  uint64_t seed = 0;
  /// Any of these ends the text, and is not part of it.
  std::vector<int32_t> stop_ids;
  /// Only ids below this are drawn, for a tokenizer with fewer tokens than the model. 0 allows all.
  int64_t vocab_size = 0;
  /// The most tokens that the model sees, such as the length it was trained on. 0 is its context length.
  int64_t window = 0;
  bool use_cache = true;
  /// Gets each token as soon as it is drawn. Returning false makes it the last.
  std::function<bool(int32_t)> on_token;
};

/// The tokens that follow `prompt`, which has at least one. Dropout is off meanwhile. A prompt longer than
/// the window loses its start, and whenever the text outgrows the window, the model goes on from its later
/// half.
std::vector<int32_t> generate(LanguageModel& model, std::span<const int32_t> prompt,
                              const GenerateOptions& options = {});

struct BatchOptions {
  int64_t most_texts = 64;
  int64_t most_bytes = int64_t{4} << 30;  ///< Of the KV cache, which always takes one text.
  /// Gets the number of texts that are finished, whenever that grows.
  std::function<void(int64_t)> on_progress = {};
};

/// What generate() gives for each prompt, made for many at once. Prompt i has the seed `options.seed + i`,
/// and `on_token` is not called.
std::vector<std::vector<int32_t>> generate_batch(LanguageModel& model,
                                                 const std::vector<std::vector<int32_t>>& prompts,
                                                 const GenerateOptions& options = {},
                                                 const BatchOptions& batch = {});

/// generate() again and again with one KV cache, as in a chat. What a prompt has in common with the start of
/// the last prompt and its answer is not run again. The model outlives this, and its weights stay as they
/// are.
class Generator {
 public:
  explicit Generator(LanguageModel& model) : model_(model) {}

  std::vector<int32_t> generate(std::span<const int32_t> prompt, const GenerateOptions& options = {});
  /// How many tokens of the last prompt were in the cache already.
  int64_t reused() const { return reused_; }

 private:
  /// Makes `prompt` the text so far, with room for `capacity` tokens.
  void start_from(std::span<const int32_t> prompt, int64_t capacity);

  LanguageModel& model_;
  std::optional<KvCache> cache_;
  std::vector<int32_t> seen_;  // the cache holds the first of these
  int64_t reused_ = 0;
};

}  // namespace wg::nn
