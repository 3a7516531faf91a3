// Layers with state: generation, adapters, exports, and the matrices that Muon takes.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/experts.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/generate.h>
#include <widegrad/nn/lora.h>
#include <widegrad/nn/recurrent.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

/// A DeltaNet and then attention, with experts after the first.
nn::Gpt random_hybrid(Device device) {
  const auto make_attention = [](const nn::GptConfig& c, int64_t block) {
    const nn::DeltaNetOptions options = {.key_heads = 1, .key_dim = 4, .heads = 2, .value_dim = 6};
    return block == 0 ? std::make_unique<nn::GatedDeltaNet>(c.width, options) : nullptr;
  };
  const auto make_mlp = [](const nn::GptConfig& c, int64_t block) {
    return block == 0 ? std::make_unique<nn::Experts>(c.width, 8, nn::ExpertsOptions{{.experts = 3}})
                      : nullptr;
  };
  nn::Gpt model =
      random_gpt(tiny_llama(), {.device = device, .make_attention = make_attention, .make_mlp = make_mlp});
  kernels::fill(model.parameter("blocks.0.attention.dt_bias").value(), -3);  // a long memory
  return model;
}

WG_DEVICE_SUITE(LayerState);

TEST_P(LayerState, ACacheIsRightAfterGrowingACutAndAClear) {
  nn::Gpt model = random_hybrid(device());
  const nn::EvalScope eval(model);
  const Tensor tokens = random_tokens({2, 7}, device(), 1);
  nn::KvCache cache(3);
  const auto error_at = [&](int64_t end) {
    cache.reserve(end);
    const Tensor cached = model.next_logits(tokens.slice(1, cache.length(), end), &cache);
    return relative_error(cached, model.next_logits(tokens.slice(1, 0, end)));
  };
  for (const int64_t end : {2, 3, 7}) EXPECT_LT(error_at(end), 1e-5) << end;
  EXPECT_FALSE(cache.replays());
  cache.truncate(4);
  EXPECT_TRUE(cache.replays());
  EXPECT_LT(error_at(5), 1e-5);
  cache.clear();
  EXPECT_LT(error_at(2), 1e-5);
}

TEST_P(LayerState, PackedDocumentsStayApart) {
  nn::Gpt model = random_hybrid(device());
  expect_documents_stay_apart(model);
}

TEST(StatefulGenerator, GivesTheUncachedTextOnEveryCall) {
  nn::Gpt model = random_hybrid({});
  nn::Generator generator(model);
  const auto answer = [&](const std::vector<int32_t>& prompt) {
    std::vector<int32_t> ids = generator.generate(prompt, {.max_tokens = 4, .sampling = {.temperature = 0}});
    EXPECT_EQ(ids, nn::generate(model, prompt,
                                {.max_tokens = 4, .sampling = {.temperature = 0}, .use_cache = false}));
    return ids;
  };
  std::vector<int32_t> talk = {1, 2, 3};
  const std::vector<int32_t> first = answer(talk);
  EXPECT_EQ(answer(talk), first);
  talk.insert(talk.end(), first.begin(), first.end());
  talk.push_back(7);
  answer(talk);
  EXPECT_EQ(generator.reused(), 6);  // a chat that only grows runs nothing again
  talk[4] ^= 1;
  answer(talk);
  EXPECT_EQ(generator.reused(), 0);
}

TEST(StatefulCache, APassThatThrowsSpoilsNoState) {
  struct Flaky : nn::Layer {
    explicit Flaky(const bool& flag) : fails(flag) {}
    Variable forward(const Variable& x) override { return fails ? throw InputError("flaky") : x; }
    const bool& fails;
  };
  bool fails = false;
  nn::Gpt model =
      random_gpt(tiny_llama(),
                 {.make_attention =
                      [](const nn::GptConfig& c, int64_t) {
                        return std::make_unique<nn::GatedDeltaNet>(c.width, nn::DeltaNetOptions{1, 4});
                      },
                  .make_mlp = [&](const nn::GptConfig&, int64_t) { return std::make_unique<Flaky>(fails); }});
  const Tensor tokens = random_tokens({1, 5}, {}, 1);
  nn::KvCache cache(5);
  model.next_logits(tokens.slice(1, 0, 3), &cache);
  fails = true;
  for (int i = 0; i < 2; ++i)  // the second time it is the replay that throws
    EXPECT_TRUE(refuses([&] { model.next_logits(tokens.slice(1, 3, 5), &cache); }, {"flaky"}));
  fails = false;
  const Tensor again = model.next_logits(tokens.slice(1, 3, 5), &cache);
  EXPECT_LT(relative_error(again, model.next_logits(tokens)), 1e-5);
}

TEST_P(LayerState, ALayerThatReadsAWeightGetsItsAdapter) {
  struct Reader : nn::Module {
    nn::Linear& inner = add_module<nn::Linear>("inner", 4, 6, {.bias = false, .parts = {{"a", 2}, {"b", 4}}});
  } model;
  model.to(device());
  nn::add_lora(model, {.rank = 2, .targets = {"b"}});
  randomize(model);
  const Tensor x = random_tensor({3, 4}, DType::fp32, device(), 1);
  const Variable called = model.inner(x);
  sum(called * called).backward();
  const Tensor expected = kernels::clone(model.parameter("inner.b.lora_a").grad());
  model.zero_grad();
  const Variable read = linear(x, model.inner.weight());
  sum(read * read).backward();
  EXPECT_LT(relative_error(read.value(), called.value()), 1e-6);
  EXPECT_LT(relative_error(model.parameter("inner.b.lora_a").grad(), expected), 1e-5);
  EXPECT_GT(relative_error(linear(x, model.inner.base_weight()).value(), called.value()), 0.1);
}

TEST(HiddenMatrices, LeaveOutRoutersAndDepthwiseKernels) {
  std::vector<std::string> names;
  for (const NamedParameter& each : random_hybrid({}).hidden_matrices()) {
    if (each.name.starts_with("blocks.0.")) names.push_back(each.name.substr(9));
  }
  EXPECT_EQ(names,
            (std::vector<std::string>{"attention.qkv.weight", "attention.z.weight", "attention.b.weight",
                                      "attention.a.weight", "attention.out.weight", "mlp.routed.up.weight",
                                      "mlp.routed.down.weight"}));
  nn::Gpt adapted = random_hybrid({});
  nn::add_lora(adapted, {.rank = 1});
  EXPECT_EQ(
      std::ranges::count(adapted.hidden_matrices(), "blocks.0.mlp.routed.down.lora_a", &NamedParameter::name),
      1);
}

TEST(HiddenMatrices, ThoseOutsideALinearAreNamedAsLeftOutOfFp8) {
  struct Stacked : nn::Layer {
    Variable forward(const Variable& x) override { return x; }
    Variable gate = add_parameter("gate.weight", {4, 16}, {}),
             up = add_parameter("experts.up", {4, 16, 16}, {});
  };
  nn::Gpt model({.vocab_size = 16, .context_length = 4, .layers = 1, .width = 16, .heads = 1},
                {.make_mlp = [](const nn::GptConfig&, int64_t) { return std::make_unique<Stacked>(); }});
  EXPECT_EQ(nn::use_fp8(model), std::vector<std::string>{"blocks.0.mlp.experts.up"});
}

}  // namespace
}  // namespace wg::testing
