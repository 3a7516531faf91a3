#include <cmath>

#include <widegrad/autograd/ops.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/graph.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/lora.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(GptOnDevice);

/// A user's layer, with no code for dtypes or devices.
class SquaredMlp : public nn::Layer {
 public:
  explicit SquaredMlp(int64_t width)
      : project_(add_module<nn::Linear>("project", width, width)),
        scale_(add_parameter("scale", {width}, nn::Init::constant(1))) {}

  Variable forward(const Variable& x) override { return pow(project_(x), 2) * scale_; }

 private:
  nn::Linear& project_;
  Variable scale_;
};

/// A gradient is linear in the rows' losses, and a row's activations do not depend on which other rows count.
/// So the gradient for two rows equals the sum of each row's, up to the roundings between the activations'
/// gradients and the .grad: about 1e-7 in fp32, and 2e-3 if a single one is to bf16.
std::map<std::string, double> additivity_errors(nn::Gpt& model) {
  const Tensor tokens = random_tokens({2, 8}, model.device(), 1, 5);
  const auto backward = [&](int64_t begin, int64_t end) {
    const Tensor targets = Tensor::full({2, 8}, kIgnoreTarget, DType::int32, model.device());
    kernels::copy_into(targets.slice(0, begin, end),
                       random_tokens({2, 8}, model.device(), 2).slice(0, begin, end));
    model.loss(tokens, targets, Reduction::sum).backward();
  };
  set_deterministic(true);
  backward(0, 1);
  Gradients sums = take_gradients(model);
  backward(1, 2);
  for (const auto& [name, gradient] : take_gradients(model)) {
    for (size_t i = 0; i < gradient.size(); ++i) sums[name][i] += gradient[i];
  }
  backward(0, 2);
  set_deterministic(false);

  std::map<std::string, double> errors;
  for (const auto& [name, variable] : model.parameters()) {
    errors[name] = relative_error(variable.grad(), sums[name]);
  }
  model.zero_grad();
  return errors;
}

TEST_P(GptOnDevice, EveryBf16ParameterGetsATrueFp32Gradient) {
  nn::GptOptions plain{.dtype = DType::bf16, .device = device()}, custom = plain;
  custom.recompute = true;
  custom.make_mlp = [](const nn::GptConfig& config, int64_t block) {
    return block == 0 ? std::make_unique<SquaredMlp>(config.width) : nullptr;
  };
  for (const auto& [config, options] : std::vector<std::pair<nn::GptConfig, nn::GptOptions>>{
           {tiny_gpt2(), plain}, {tiny_qwen3(), plain}, {tiny_qwen2(), custom}}) {
    nn::Gpt model = random_gpt(config, options);
    for (const auto& [name, error] : additivity_errors(model)) EXPECT_LT(error, 1e-6) << name;
    // The same measure sees a bf16 gradient, for every parameter.
    for (const NamedParameter& parameter : model.parameters()) parameter.variable.set_grad_dtype(DType::bf16);
    for (const auto& [name, error] : additivity_errors(model)) EXPECT_GT(error, 1e-4) << name;
  }
}

TEST_P(GptOnDevice, Bf16GradientsAreNearThoseOfFp32) {
  const Tensor tokens = random_tokens({2, 8}, {}, 1), targets = random_tokens({2, 8}, {}, 2);
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_qwen3()}) {
    nn::Gpt model = random_gpt(config, {.dtype = DType::bf16});
    model.to(DType::fp32);
    model.loss(tokens, targets).backward();
    const Gradients expected = take_gradients(model);
    model.to(DType::bf16);
    model.to(device());
    model.loss(tokens.to(device()), targets.to(device())).backward();
    expect_gradients(model, expected, 4e-2);
  }
}

TEST_P(GptOnDevice, ATiedGradientIsTheSumOfAnUntiedTwins) {
  nn::GptConfig untied = tiny_gpt2();
  untied.tie_embeddings = false;
  nn::Gpt model = random_gpt(tiny_gpt2(), {.device = device()}),
          twin = random_gpt(untied, {.device = device()});
  twin.head().weight().value().copy_from(model.head().weight().value());
  for (uint64_t pass = 0; pass < 3; ++pass) {
    const Tensor tokens = random_tokens({1, 8}, device(), pass), targets = random_tokens({1, 8}, device(), 9);
    model.loss(tokens, targets).backward();
    twin.loss(tokens, targets).backward();
  }
  Gradients expected = take_gradients(twin);
  const std::vector<double>& head = expected["head.weight"];
  for (size_t i = 0; i < head.size(); ++i) expected["token_embedding.weight"][i] += head[i];
  expect_gradients(model, expected, 1e-6);
}

TEST_P(GptOnDevice, RecomputeKeepsTheDropoutMasks) {
  const Tensor tokens = random_tokens({2, 8}, device(), 1), targets = random_tokens({2, 8}, device(), 2);
  nn::Gpt model = random_gpt(tiny_gpt2(), {.device = device(), .dropout = 0.1F});
  const auto two_passes = [&](bool recompute) {
    model.set_recompute(recompute);
    manual_seed(5);
    const Variable first = model.loss(tokens, targets);
    first.backward();
    return std::pair{first.item(), model.loss(tokens, targets).item()};
  };
  const auto plain = two_passes(false);
  EXPECT_GT(std::abs(plain.first - plain.second), 1e-4);
  const Gradients expected = take_gradients(model);
  const auto recomputed = two_passes(true);
  EXPECT_FLOAT_EQ(recomputed.first, plain.first);
  EXPECT_FLOAT_EQ(recomputed.second, plain.second);
  expect_gradients(model, expected, 1e-6);
}

TEST_P(GptOnDevice, RecomputingActivationsKeepsLessForTheSameGradients) {
  const Tensor tokens = random_tokens({4, 8}, device(), 1), targets = random_tokens({4, 8}, device(), 2);
  for (const bool lora : {false, true}) {
    for (const nn::GptConfig& config : {tiny_gpt2().resolved(), tiny_qwen3().resolved()}) {
      nn::Gpt model = random_gpt(config, {.device = device()});
      if (lora) nn::add_lora(model, {.rank = 2});
      const auto bytes_kept = [&](bool remaking) {
        model.set_recompute_activations(remaking);
        const int64_t before = memory_stats(device()).live_bytes;
        const Variable loss = model.loss(tokens, targets);
        const int64_t kept = memory_stats(device()).live_bytes - before;
        loss.backward();
        return kept;
      };
      const int64_t plain = bytes_kept(false);
      std::vector<std::pair<Variable, std::vector<float>>> expected;
      for (const auto& [name, variable] : model.parameters()) {
        if (variable.requires_grad()) expected.emplace_back(variable, variable.grad().to_vector());
      }
      model.zero_grad();
      // Two norms' results and the activation's, in each block. Under LoRA the first is a constant, and is
      // kept.
      const int64_t per_token =
          config.layers * (2 * config.width + config.mlp_width) - (lora ? config.width : 0);
      EXPECT_GE(plain - bytes_kept(true), 4 * tokens.numel() * per_token);
      for (const auto& [variable, gradient] : expected) EXPECT_EQ(variable.grad().to_vector(), gradient);
    }
  }
}

TEST_P(GptOnDevice, TheLossIsOverTheVocabularyAlone) {
  const Tensor tokens = random_tokens({2, 8}, device(), 1), targets = random_tokens({2, 8}, device(), 2);
  nn::Gpt model = random_gpt(tiny_llama(), {.device = device()});
  EXPECT_EQ(model(tokens).shape(), (Shape{2, 8, 65}));
  EXPECT_NEAR(model.loss(tokens, targets).item(), cross_entropy(model(tokens), targets).item(), 1e-5);
  kernels::fill(model.head().weight().value(), 0);
  EXPECT_NEAR(model.loss(tokens, targets).item(), 4.174387, 1e-5);
}

TEST_P(GptOnDevice, CachedLogitsEqualUncached) {
  const NoGrad no_grad;
  const Tensor tokens = random_tokens({2, 9}, device(), 1);
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const nn::GptConfig& config : {tiny_gpt2(), tiny_llama(), tiny_qwen3()}) {
      nn::Gpt model = random_gpt(config, {.dtype = dtype, .device = device()});
      nn::KvCache cache(12);
      std::vector<Variable> pieces;
      for (const int64_t end : {4, 5, 8, 9}) {
        pieces.push_back(model(kernels::contiguous(tokens.slice(1, cache.length(), end)), &cache));
      }
      EXPECT_LT(relative_error(concat(pieces, 1).value(), model(tokens).value()),
                dtype == DType::fp32 ? 1e-5 : 2e-2);
    }
  }
}

TEST_P(GptOnDevice, RopeAnglesStayExactFarOut) {
  nn::GptConfig config = tiny_qwen2();
  config.head_dim = 16;
  nn::RotaryTable table(config.resolved().rope());
  std::vector<float> pairs(3 * 16);
  std::fill_n(pairs.begin(), 8, 1);
  const Tensor qkv = Tensor::from_vector(pairs, {1, 1, 48}, DType::bf16, device());
  const auto rotated = [&](int64_t position) {
    return rotary(qkv, {1, 1}, table.rows(position, position + 1, device())).value().to_vector();
  };
  EXPECT_NEAR(rotated(256)[0], -0.0398, 2e-3);
  EXPECT_NEAR(rotated(256)[8], -0.9992, 2e-3);
  EXPECT_NEAR(rotated(257)[0], 0.8193, 2e-3);
  EXPECT_NEAR(rotated(257)[8], -0.5734, 2e-3);
  for (const int64_t position : {4095, 8191}) {
    const std::vector<float> q = rotated(position);
    for (int pair = 0; pair < 8; ++pair) {
      const double angle = position * std::pow(10000.0, -pair / 8.0);
      EXPECT_NEAR(q[pair], std::cos(angle), 0x1p-9) << position << " " << pair;
      EXPECT_NEAR(q[8 + pair], std::sin(angle), 0x1p-9) << position << " " << pair;
    }
  }
}

TEST_P(GptOnDevice, ASteadyPassNeedsNothingFromTheHost) {
  if (device().is_cpu()) GTEST_SKIP() << "only a GPU has graphs";
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_qwen3()}) {
    nn::Gpt model = random_gpt(config, {.device = device()});
    const Tensor tokens = random_tokens({1, 4}, device(), 1);
    const auto pass = [&] { model.loss(tokens, tokens).backward(); };
    pass();
    const Gradients expected = take_gradients(model);
    // A recording refuses to wait for the device, as an upload does.
    const Graph graph(device(), pass);
    model(random_tokens({1, 16}, device(), 2));  // extends the RoPE table
    for (const NamedParameter& parameter : model.parameters()) kernels::fill(parameter.variable.grad(), 0);
    graph.launch();
    expect_gradients(model, expected, 1e-6);
  }
}

TEST(Gpt, StartsAsGpt2Does) {
  nn::GptConfig config = nn::GptConfig::preset("tiny");
  manual_seed(7);
  const nn::Gpt model(config);
  for (const auto& [name, variable] : model.parameters()) {
    const double rms = std::sqrt(mean(variable * variable).item());
    const bool residual = name.ends_with("out.weight") || name.ends_with("down.weight");
    if (variable.rank() == 2) {
      EXPECT_NEAR(rms / (residual ? 0.01 : 0.02), 1, 0.05) << name;
    } else {
      EXPECT_EQ(rms, name.ends_with(".bias") ? 0 : 1) << name;
    }
  }
  const auto weights = [](const nn::Gpt& of, int block) {
    return of.block(block).mlp().parameter("up.weight").value().to_vector();
  };
  EXPECT_NE(weights(model, 0), weights(model, 1));
  EXPECT_NE(weights(model, 0), weights(nn::Gpt(config), 0));
  manual_seed(7);
  expect_same_weights(nn::Gpt(config), model);
}

TEST(Gpt, RefusesBadInput) {
  nn::Gpt model(tiny_gpt2());
  nn::KvCache cache(4);
  const auto ids = [](const Shape& shape) { return random_tokens(shape, {}, 1); };
  EXPECT_TRUE(refuses([&] { model(ids({1, 17})); }, {"17", "context length", "16"}));
  EXPECT_TRUE(refuses([&] { model(ids({8})); }, {"[batch, T]", "int32[8]"}));
  EXPECT_TRUE(refuses([&] { model(ids({1, 0})); }, {"at least one"}));
  EXPECT_TRUE(refuses([&] { model(Tensor::zeros({1, 8})); }, {"int32", "fp32"}));
  EXPECT_TRUE(refuses([&] { model(Tensor::full({1, 2}, 65, DType::int32)); }, {"65"}));
  EXPECT_TRUE(refuses([&] { model.loss(ids({2, 4}), ids({2, 3})); }, {"[2, 3]"}));
  EXPECT_TRUE(refuses([&] { model(ids({1, 2}), &cache); }, {"NoGrad"}));

  const NoGrad no_grad;
  model(ids({1, 2}), &cache);
  EXPECT_TRUE(refuses([&] { model(ids({1, 3}), &cache); }, {"5 tokens", "KV cache"}));
  EXPECT_TRUE(refuses([&] { model(ids({2, 1}), &cache); }, {"batch size", "clear()"}));
  EXPECT_EQ(cache.length(), 2);
  EXPECT_TRUE(
      refuses([] { nn::Gpt({.layers = 1000, .width = 1 << 17, .heads = 1 << 10}); }, {"TiB", "smaller"}));
}

TEST(Gpt, RecomputeRefusesAModelThatHasGoneOrChangedItsMode) {
  const Tensor tokens = Tensor::zeros({1, 4}, DType::int32);
  const Variable orphan = nn::Gpt(tiny_gpt2(), {.recompute = true}).loss(tokens, tokens);
  EXPECT_TRUE(refuses([&] { orphan.backward(); }, {"outlive the backward pass"}));

  nn::Gpt model(tiny_gpt2(), {.dropout = 0.5F, .recompute = true});
  const Variable loss = model.loss(tokens, tokens);
  model.eval();
  EXPECT_TRUE(refuses([&] { loss.backward(); }, {"other random numbers", "eval()"}));
}

static_assert(!std::is_copy_constructible_v<nn::KvCache> && std::is_move_constructible_v<nn::KvCache>);

}  // namespace
}  // namespace wg::testing
