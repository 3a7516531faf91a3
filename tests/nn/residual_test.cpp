// The residual stream in fp32.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/gpt.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/optimizer.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(WideStream);

TEST_P(WideStream, AProgramsOwnLayerKeepsWhatBf16WouldDropBothWays) {
  const nn::BuildScope here({.device = device()});
  for (const char* recipe : {"bf16-master", "bf16-wide"}) {
    nn::RmsNorm norm(8);
    const optim::Optimizer optimizer(norm.parameters(), optim::adamw(),
                                     {.recipe = optim::parse_recipe(recipe)});
    const bool wide = recipe == std::string_view("bf16-wide");
    const auto filled = [&](double value) { return Tensor::full({1, 8}, value, DType::bf16, device()); };
    const Variable table = Variable::parameter(Tensor::zeros({2, 8}, DType::bf16, device()));
    nn::Residual x(filled(256));
    norm(x);
    x += embedding(table, Tensor::zeros({1}, DType::int32, device()));
    Variable loss = sum(x.value()) * 0;
    // In bf16, 256 + 0.5 is 256: in the stream, and in its gradient, which gets the last term first.
    for (int i = 0; i < 8; ++i) {
      x += filled(0.5);
      EXPECT_EQ(norm(x).dtype(), DType::bf16);
      loss = loss + sum(x.value()) * 0.5F;
    }
    x += filled(0);
    (loss + sum(x.value()) * 256).backward();
    EXPECT_EQ(x.value().dtype(), DType::bf16);
    EXPECT_EQ(x.value().value().to_vector()[0], wide ? 260 : 256) << recipe;
    EXPECT_EQ(table.grad().to_vector()[0], wide ? 260 : 256) << recipe;
  }
}

TEST_P(WideStream, ProductsStayInBf16AndRecomputingChangesNothing) {
  const auto gradient = [&](bool recompute, bool activations) {
    manual_seed(1);
    nn::Gpt model(nn::GptConfig::preset("llama-tiny"), {.dtype = DType::bf16,
                                                        .device = device(),
                                                        .recompute = recompute,
                                                        .recompute_activations = activations});
    nn::use_wide_residual(model);
    model.set_observer(
        [](const nn::Module& /*block*/, const Tensor& stream) { EXPECT_EQ(stream.dtype(), DType::fp32); });
    const Tensor tokens = random_tokens({1, 6}, device(), 1);
    EXPECT_EQ(model.hidden(tokens).dtype(), DType::bf16);
    model.loss(tokens, random_tokens({1, 6}, device(), 2)).backward();
    return model.parameter("blocks.0.attention.qkv.weight").grad().to_vector();
  };
  const std::vector<float> plain = gradient(false, false);
  EXPECT_EQ(gradient(true, false), plain);
  EXPECT_EQ(gradient(false, true), plain);
}

TEST_P(WideStream, AnMlpRoundsOnlyItsActivation) {
  nn::Mlp mlp({.width = 8, .hidden = 16, .bias = true, .init = nn::Init::normal(1)});
  mlp.to(device());
  mlp.to(DType::bf16);
  const Variable x = random_tensor({1, 3, 8}, DType::bf16, device(), 1);
  const auto in_fp32 = [&](const std::string& layer, const Variable& input) {
    return linear(cast(input, DType::fp32), mlp.parameter(layer + ".weight"), mlp.parameter(layer + ".bias"));
  };
  const std::vector<double> expected =
      in_fp32("down", cast(swiglu(in_fp32("up", x)), DType::bf16)).value().to_vector<double>();
  EXPECT_GT(relative_error(mlp(x).value(), expected), 1e-3);
  nn::use_wide_residual(mlp);
  EXPECT_LT(relative_error(mlp(x).value(), expected), 1e-6);
  EXPECT_EQ(mlp(x).grad_dtype(), DType::bf16);
}

TEST(KeptDtype, AnFp32WeightWidensOnlyItsOwnLayer) {
  nn::Gpt model(nn::GptConfig::preset("tiny"));
  for (const char* name : {"token_embedding.weight", "blocks.0.mlp.up.weight", "final_norm.weight"})
    model.parameter(name).keep_dtype(DType::fp32);
  model.to(DType::bf16);
  EXPECT_EQ(model.head().weight().dtype(), DType::fp32);
  EXPECT_EQ(model.dtype(), DType::bf16);
  EXPECT_EQ(model.hidden(random_tokens({1, 6}, {}, 1)).dtype(), DType::bf16);
  EXPECT_EQ(model.block(0).mlp()(Tensor::zeros({2, 64}, DType::bf16)).dtype(), DType::bf16);
}

}  // namespace
}  // namespace wg::testing
