#include <algorithm>
#include <cmath>
#include <thread>

#include <widegrad/kernels/copy.h>
#include <widegrad/nn/generate.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

using TokenIds = std::vector<int32_t>;

WG_DEVICE_SUITE(GenerateOnDevice);

/// How often each token comes up over evenly spaced draws, for probabilities of 0.1, 0.4, 0, 0.2 and 0.3.
std::vector<int> draws_in_a_thousand(const nn::Sampling& sampling) {
  const std::vector<float> logits = {std::log(1.0F), std::log(4.0F), -INFINITY, std::log(2.0F),
                                     std::log(3.0F)};
  std::vector<int> counts(logits.size());
  for (int i = 0; i < 1000; ++i) ++counts[nn::sample_token(logits, sampling, (i + 0.5) / 1000)];
  return counts;
}

TEST(Sampling, DrawsInTheRightProportions) {
  using Counts = std::vector<int>;
  EXPECT_EQ(draws_in_a_thousand({}), (Counts{100, 400, 0, 200, 300}));
  EXPECT_EQ(draws_in_a_thousand({.temperature = 0}), (Counts{0, 1000, 0, 0, 0}));
  EXPECT_EQ(draws_in_a_thousand({.temperature = 1e-300}), (Counts{0, 1000, 0, 0, 0}));
  EXPECT_EQ(draws_in_a_thousand({.temperature = 0.5}), (Counts{33, 534, 0, 133, 300}));
  EXPECT_EQ(draws_in_a_thousand({.top_k = 2}), (Counts{0, 571, 0, 0, 429}));
  EXPECT_EQ(draws_in_a_thousand({.top_k = 99}), (Counts{100, 400, 0, 200, 300}));
  EXPECT_EQ(draws_in_a_thousand({.top_p = 0.75}), (Counts{0, 444, 0, 222, 334}));
  EXPECT_EQ(draws_in_a_thousand({.top_p = 1e-9}), (Counts{0, 1000, 0, 0, 0}));
  // Within the top three, the top two hold 7/9.
  EXPECT_EQ(draws_in_a_thousand({.top_k = 3, .top_p = 0.75}), (Counts{0, 571, 0, 0, 429}));
}

TEST(Sampling, RefusesBadSettingsAndLogits) {
  EXPECT_TRUE(refuses([] { draws_in_a_thousand({.temperature = -1}); }, {"temperature"}));
  EXPECT_TRUE(refuses([] { draws_in_a_thousand({.temperature = NAN}); }, {"temperature"}));
  EXPECT_TRUE(refuses([] { draws_in_a_thousand({.top_k = -1}); }, {"top-k"}));
  EXPECT_TRUE(refuses([] { draws_in_a_thousand({.top_p = 0}); }, {"top-p"}));
  EXPECT_THROW(nn::sample_token(std::vector<float>{1, NAN}, {.temperature = 0}, 0), Error);
}

TEST_P(GenerateOnDevice, GreedyTokensAreTheArgmaxOfAWholePass) {
  nn::Gpt model = random_gpt(tiny_llama(), {.device = device(), .dropout = 0.5F});
  TokenIds text = {1, 2, 3};
  const TokenIds made = nn::generate(model, text, {.max_tokens = 6, .sampling = {.temperature = 0}});
  EXPECT_TRUE(model.is_training());
  ASSERT_EQ(made.size(), 6);

  model.eval();
  text.insert(text.end(), made.begin(), made.end());
  const Tensor logits = model(Tensor::from_vector(text, {1, 9}, DType::int32, device())).value();
  for (int64_t t = 2; t < 8; ++t) {
    const std::vector<float> row = logits.select(1, t).to_vector();
    EXPECT_EQ(std::ranges::max_element(row) - row.begin(), text[t + 1]);
  }
}

TEST_P(GenerateOnDevice, AGeneratorRunsOnlyWhatIsNewInAPrompt) {
  nn::Gpt model = random_gpt(tiny_mistral(), {.device = device()});
  nn::Generator generator(model);
  const auto next = [&](const TokenIds& prompt, int64_t max_tokens) {
    nn::GenerateOptions options = {.max_tokens = max_tokens, .sampling = {.temperature = 0}};
    const TokenIds made = generator.generate(prompt, options);
    options.use_cache = false;
    EXPECT_EQ(made, nn::generate(model, prompt, options));
    return generator.reused();
  };
  EXPECT_EQ(next({1, 2, 3, 4, 5, 6}, 2), 0);
  EXPECT_EQ(next({1, 2, 3, 4, 9, 9}, 2), 4);
  EXPECT_EQ(next({1, 2, 3}, 1), 2);
  EXPECT_EQ(next({1, 2, 3, 7, 7, 7, 7, 7, 7}, 1), 3);  // the cache grows, and keeps what it has
}

TEST_P(GenerateOnDevice, ABf16ModelsLogitsAreNotRounded) {
  nn::Gpt model(tiny_gpt2(), {.dtype = DType::bf16, .device = device()});
  const Tensor head = model.head().weight().value();
  kernels::fill(model.parameter("final_norm.weight").value(), 0);
  kernels::fill(model.parameter("final_norm.bias").value(), 1);
  // Every logit is 128, but for one of 128.0625, which bf16 cannot tell from the rest.
  kernels::fill(head, 8);
  kernels::fill(head.select(0, 9).slice(0, 0, 1), 8.0625);
  EXPECT_EQ(nn::generate(model, TokenIds{0}, {.max_tokens = 1, .sampling = {.temperature = 0}}), TokenIds{9});
}

TEST(Generate, GoesOnPastTheContextWithOrWithoutACache) {
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_qwen3()}) {
    nn::Gpt model = random_gpt(config);
    for (const int64_t window : {0, 1, 5}) {
      const TokenIds prompt = random_tokens({20}, {}, 1).to_vector<int32_t>();
      const TokenIds cached = nn::generate(model, prompt, {.max_tokens = 40, .window = window});
      EXPECT_EQ(cached.size(), 40);
      EXPECT_EQ(nn::generate(model, std::span(prompt).last(16),
                             {.max_tokens = 40, .window = window, .use_cache = false}),
                cached);
    }
  }
}

TEST(Generate, FollowsItsSeedAndStopsWhenTold) {
  nn::Gpt model = random_gpt(tiny_gpt2());
  const TokenIds prompt = {7};
  TokenIds streamed;
  nn::GenerateOptions options{.max_tokens = 30, .seed = 1};
  const TokenIds whole = nn::generate(model, prompt, options);
  EXPECT_NE(nn::generate(model, prompt, {.max_tokens = 30, .seed = 2}), whole);

  options.on_token = [&](int32_t token) {
    streamed.push_back(token);
    return streamed.size() < 4;
  };
  EXPECT_EQ(nn::generate(model, prompt, options), TokenIds(whole.begin(), whole.begin() + 4));
  EXPECT_EQ(streamed, TokenIds(whole.begin(), whole.begin() + 4));

  options = {.max_tokens = INT64_MAX, .seed = 1, .stop_ids = {-1, whole[9]}};
  EXPECT_EQ(nn::generate(model, prompt, options),
            TokenIds(whole.begin(), std::ranges::find(whole, whole[9])));
  EXPECT_TRUE(nn::generate(model, prompt, {.max_tokens = 0}).empty());
}

TEST(Generate, DrawsOnlyRealIds) {
  nn::Gpt model(tiny_gpt2());
  const TokenIds prompt = {0};
  EXPECT_EQ(std::ranges::max(nn::generate(model, prompt, {.max_tokens = 600})), 64);
  EXPECT_EQ(std::ranges::max(nn::generate(model, prompt, {.max_tokens = 100, .vocab_size = 5})), 4);
  EXPECT_TRUE(refuses([&] { nn::generate(model, TokenIds{65}); }, {"65", "vocabulary"}));
  EXPECT_TRUE(refuses([&] { nn::generate(model, {}); }, {"at least one"}));
}

/// A user's attention layer that knows nothing of caches.
class UncachedAttention : public nn::AttentionLayer {
 public:
  explicit UncachedAttention(const nn::GptConfig& config)
      : inner_(add_module<nn::CausalSelfAttention>("inner", nn::block_options(config).attention)) {}

  Variable forward(const Variable& x, const nn::AttentionContext& context) override {
    return inner_(x, {.rotary = context.rotary});
  }

 private:
  nn::CausalSelfAttention& inner_;
};

TEST(Generate, GivesWholeSequencesToAttentionWithoutACache) {
  nn::GptConfig config = tiny_llama();
  config.init_stddev = 0.5;
  manual_seed(1);
  nn::Gpt standard(config);
  manual_seed(1);
  nn::Gpt custom(config, {.make_attention = [](const nn::GptConfig& resolved, int64_t /*block*/) {
                   return std::make_unique<UncachedAttention>(resolved);
                 }});
  const TokenIds prompt = {1, 2};
  EXPECT_EQ(nn::generate(custom, prompt, {.max_tokens = 20}),
            nn::generate(standard, prompt, {.max_tokens = 20}));
}

TEST(Generate, SeveralThreadsMayShareAModel) {
  nn::Gpt model = random_gpt(tiny_llama(), {.dropout = 0.5});
  nn::Gpt twin = random_gpt(tiny_llama());
  const auto greedy = [](nn::Gpt& gpt) {
    return nn::generate(gpt, TokenIds{1}, {.max_tokens = 12, .sampling = {.temperature = 0}});
  };
  const TokenIds expected = greedy(twin);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 5; ++i) EXPECT_EQ(greedy(model), expected);
    });
  }
  threads.clear();
  EXPECT_TRUE(model.is_training());
}

}  // namespace
}  // namespace wg::testing
