#include <cmath>

#include <widegrad/autograd/fp8_ops.h>
#include <widegrad/core/graph.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>

#include "tests/nn/models.h"
#include "tests/support/ranks.h"
#include "tests/train/fixtures.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(Fp8Products);

/// The values that a matrix has in a product.
std::vector<double> as_quantized(kernels::Fp8 format, const Tensor& x) {
  const kernels::Fp8Matrix codes = kernels::quantize(format, x).plain;
  std::vector<double> values = kernels::decode(codes).to_vector<double>();
  const float scale = codes.scale.item();
  for (double& value : values) value *= scale;
  return values;
}

/// a transposed @ b, for matrices of 16 by 16.
void add_outer_products(std::vector<double>& sum, const std::vector<double>& a,
                        const std::vector<double>& b) {
  for (int i = 0; i < 16 * 16 * 16; ++i)
    sum[i % 256] += a[i / 256 * 16 + i / 16 % 16] * b[i / 256 * 16 + i % 16];
}

nn::Gpt fp8_gpt(nn::GptConfig config, Device device, bool recompute = false) {
  config.mlp_width = 32;
  config.kv_heads = config.heads;
  return random_gpt(config, {.dtype = DType::bf16, .device = device, .recompute = recompute});
}

Gradients gradients_of(nn::Gpt& model, const Shape& shape = {3, 7}) {
  model.loss(random_tokens(shape, model.device(), 1), random_tokens(shape, model.device(), 2)).backward();
  return take_gradients(model);
}

/// fp8 has 2 or 3 bits of mantissa, so its gradients are near bf16's, but not as near as bf16's own rounding.
void expect_coarser(const Gradients& got, const Gradients& expected) {
  for (const auto& [name, values] : expected) {
    const double error = relative_error(Tensor::from_vector(got.at(name)), values);
    EXPECT_GT(error, 0.01) << name;
    EXPECT_LT(error, 0.3) << name;
  }
}

TEST_P(Fp8Products, AWeightsGradientStaysFp32Over512Sums) {
  const Variable weight = Variable::parameter(random_tensor({16, 16}, DType::bf16, device(), 0));
  Fp8Weight kept;
  std::vector<double> expected(256);
  for (uint64_t i = 1; i <= 512; ++i) {
    const Tensor x = random_tensor({16, 16}, DType::bf16, device(), 2 * i);
    const Tensor dy = random_tensor({16, 16}, DType::bf16, device(), 2 * i + 1);
    fp8_linear(x, weight, {}, kept).backward(dy);
    add_outer_products(expected, as_quantized(kernels::Fp8::e5m2, dy), as_quantized(kernels::Fp8::e4m3, x));
  }
  // Real tensor cores cut the terms of one product to 13 bits, before the sum in fp32.
  const bool real = device().is_cuda() && !device_info(device()).name.starts_with("Emulated");
  const double error = relative_error(weight.grad(), expected);
  RecordProperty("error", fmt::format("{:.2g}", error));
  EXPECT_LT(error, real ? 0x1p-12 : 1e-5);
}

TEST_P(Fp8Products, TheResultAndTheInputsGradientComeFromTheQuantizedOperands) {
  using enum kernels::Fp8;
  const Variable x = Variable::parameter(random_tensor({16, 16}, DType::fp32, device(), 1));
  const Tensor weight = random_tensor({16, 16}, DType::fp32, device(), 2);
  const Tensor dy = random_tensor({16, 16}, DType::fp32, device(), 3);
  Fp8Weight kept;
  const Variable y = fp8_linear(x, weight, {}, kept);
  y.backward(dy);
  std::vector<double> result(256), dx(256);
  add_outer_products(result, as_quantized(e4m3, x.value().t()), as_quantized(e4m3, weight.t()));
  add_outer_products(dx, as_quantized(e5m2, dy.t()), as_quantized(e4m3, weight));
  EXPECT_LT(relative_error(y.value(), result), 0x1p-12);
  EXPECT_LT(relative_error(x.grad(), dx), 0x1p-12);
}

TEST_P(Fp8Products, AWeightIsQuantizedAgainOnlyWhenItHasChanged) {
  const Tensor weight = random_tensor({16, 16}, DType::bf16, device(), 1);
  Fp8Weight kept;
  EXPECT_FALSE(kept.of(weight, 127).forms.plain.codes.defined());  // so few rows would not save as much
  const auto forms = [&](const Tensor& x) { return kept.of(x, 128).forms.plain; };
  const kernels::Fp8Matrix first = forms(weight);
  EXPECT_EQ(forms(weight).codes.bytes(), first.codes.bytes());
  kernels::fill(weight, 896);
  EXPECT_EQ(forms(weight).scale.item(), 2);
  EXPECT_EQ(forms(Tensor::full({16, 16}, 448, DType::bf16, device())).scale.item(), 1);
}

TEST_P(Fp8Products, EachGraphFollowsTheWeightAtEveryLaunch) {
  if (device().is_cpu()) GTEST_SKIP() << "graphs need a GPU";
  const Tensor weight = Tensor::full({16, 16}, 1, DType::fp32, device()),
               x = Tensor::full({128, 16}, 1, DType::fp32, device());
  const Tensor y = Tensor::empty_like(x);
  Fp8Weight kept;
  const auto forward = [&] { kernels::copy_into(y, fp8_linear(x, weight, {}, kept).value()); };
  forward();
  const Graph doubling(device(), [&] { kernels::copy_into({weight, true}, kernels::clone(weight)); });
  forward();
  doubling.launch();
  forward();
  EXPECT_NEAR(y.to_vector()[0], 32, 1e-3);
  const Graph first(device(), forward), second(device(), forward);
  float expected = 32;
  for (const auto& run : std::vector<std::function<void()>>{[&] { first.launch(); }, [&] { second.launch(); },
                                                            forward, forward}) {
    doubling.launch();
    run();
    EXPECT_NEAR(y.to_vector()[0], expected *= 2, 1e-3);
  }
}

TEST_P(Fp8Products, AModelTrainsInFp8AndValidatesInBf16) {
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_llama()}) {
    nn::Gpt model = fp8_gpt(config, device()), recomputing = fp8_gpt(config, device(), true);
    const Gradients plain = gradients_of(model);
    EXPECT_TRUE(nn::use_fp8(model).empty());
    EXPECT_TRUE(nn::ModelSpec(model.config()).custom_layers(model).empty());
    const Gradients narrow = gradients_of(model);
    nn::detail::use_exact_peaks(model);
    expect_coarser(gradients_of(model), plain);
    // cuDNN's backward pass may sum in another order each time.
    if (device().is_cuda()) continue;
    nn::use_fp8(recomputing);
    EXPECT_EQ(gradients_of(recomputing), narrow);
    model.eval();
    EXPECT_EQ(gradients_of(model), plain);
    model.train();
    nn::use_fp8(model, false);
    EXPECT_EQ(gradients_of(model), plain);
  }
}

// One model's error differs by a third from the next one's, so this takes the mean of several.
TEST_P(Fp8Products, BoundsAndGuessesGiveGradientsAsTrueAsExactPeaksDo) {
  const Shape enough_to_guess = {17, 16};
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_llama()}) {
    std::array<double, 2> errors = {};
    for (uint64_t seed = 1; seed <= 8; ++seed) {
      nn::Gpt model = fp8_gpt(config, device());
      randomize(model, seed);
      const Gradients plain = gradients_of(model, enough_to_guess);
      nn::use_fp8(model);
      for (double& error : errors) {
        for (const auto& [name, values] : gradients_of(model, enough_to_guess))
          error += relative_error(Tensor::from_vector(values), plain.at(name));
        nn::detail::use_exact_peaks(model);
      }
    }
    EXPECT_NE(errors[0], errors[1]);
    EXPECT_NEAR(errors[0] / errors[1], 1, 0.2);
  }
}

TEST_P(Fp8Products, LorasBaseTakesThemAndItsAdapterDoesNot) {
  struct Model : nn::Module {
    nn::Linear& layer = add_module<nn::Linear>("layer", 16, 32);
  } model;
  model.to(device());
  nn::use_fp8(model);  // as an audit or an earlier trainer may have done
  nn::add_lora(model, {.rank = 2, .alpha = 2});
  randomize(model);
  EXPECT_TRUE(nn::use_fp8(model).empty());
  const Variable a = model.parameter("layer.lora_a"), b = model.parameter("layer.lora_b");
  const auto results_of = [&](const std::function<Variable(const Variable&)>& layer) {
    const Variable x = Variable::parameter(random_tensor({3, 5, 16}, DType::fp32, device(), 1)), y = layer(x);
    model.zero_grad();
    y.backward(random_tensor(y.shape(), DType::fp32, device(), 2));
    return std::vector{y.value(), x.grad(), a.grad(), b.grad()};
  };
  Fp8Weight kept;
  const std::vector<Tensor> expected = results_of([&](const Variable& x) {
    return fp8_linear(x, model.layer.base_weight(), model.layer.bias(), kept) + linear(linear(x, a), b);
  });
  const std::vector<Tensor> got = results_of([&](const Variable& x) { return model.layer(x); });
  for (size_t i = 0; i < got.size(); ++i) EXPECT_LT(relative_error(got[i], expected[i]), 1e-6) << i;
}

TEST_P(Fp8Products, AnOverflowOnOneRankSkipsTheStepOnAll) {
  struct Model : nn::Module {
    nn::Linear& fits = add_module<nn::Linear>("fits", 16, 16, {.bias = false});
    nn::Linear& odd = add_module<nn::Linear>("odd", 3, 16);
  };
  on_ranks(2, device(), [](const train::Ranks& ranks) {
    Model model;
    int calls = 0;
    // The conversion saturates, and would by itself make the infinity a finite input.
    const auto loss = [&](const data::Batch& /*batch*/) {
      const double input = ++calls == 2 && ranks->rank() == 1 ? INFINITY : 1;
      return sum(model.fits(Tensor::full({1, 16}, input, DType::bf16, ranks->device())));
    };
    train::Options options = train::plain_sgd(3, 2);
    options.optimizer.recipe = optim::parse_recipe("fp8");
    options.verbose = true;
    std::vector<bool> skipped;
    options.on_step = [&](const train::StepMetrics& step) { skipped.push_back(step.skipped); };
    const data::TensorDataset data = train::losses_of({{1}, {1}});
    const CapturedLog log;
    train::Trainer(model, loss, data, nullptr, options, ranks).run();
    EXPECT_EQ(skipped, (std::vector{false, true, false}));
    EXPECT_EQ(log.count("leaves out 1 projection, such as odd"), ranks->rank() == 0 ? 1 : 0);
  });
}

}  // namespace
}  // namespace wg::testing
