// Projections go through their modules, and another Linear can take one's place.
#include <widegrad/autograd/ops.h>
#include <widegrad/core/profile.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/nn/generate.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/lora.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

/// The old projection, times a learned gain that starts at 2.
class Doubled : public nn::Linear {
 public:
  explicit Doubled(const nn::Linear& old)
      : Linear(old.weight(), old.bias()), gain_(add_parameter("gain", {}, nn::Init::constant(2))) {}
  Variable forward(const Variable& x) override { return Linear::forward(x) * gain_; }

 private:
  Variable gain_;
};

std::unique_ptr<nn::Linear> doubled(const std::string& /*name*/, const nn::Linear& old) {
  return std::make_unique<Doubled>(old);
}

WG_DEVICE_SUITE(LinearOnDevice);

TEST_P(LinearOnDevice, AReplacementIsHonouredByEveryFusion) {
  for (nn::GptConfig config : {tiny_gpt2(), tiny_qwen2()}) {
    config.tie_embeddings = false;
    nn::Gpt model = random_gpt(config, {.device = device()}), twin = random_gpt(config, {.device = device()});
    std::vector<std::string> names;
    nn::replace_linears(model, [&](const std::string& name, const nn::Linear& old) {
      names.push_back(name);
      return doubled(name, old);
    });
    ASSERT_EQ(names.size(), 9);
    for (const auto& [name, variable] : twin.parameters()) {
      if (std::ranges::count(names, name.substr(0, name.rfind('.'))) > 0)
        variable.set_value((variable * 2).value());
    }

    const Tensor tokens = random_tokens({2, 6}, device(), 1), targets = random_tokens({2, 6}, device(), 2);
    EXPECT_LT(relative_error(model(tokens).value(), twin(tokens).value()), 1e-5);
    EXPECT_LT(relative_error(model.next_logits(tokens), twin.next_logits(tokens)), 1e-5);
    model.loss(tokens, targets).backward();
    twin.loss(tokens, targets).backward();
    for (const std::string& name : names) {
      const Tensor expected = (Variable(twin.parameter(name + ".weight").grad()) * 2).value();
      EXPECT_LT(relative_error(model.parameter(name + ".weight").grad(), expected), 1e-4) << name;
      EXPECT_NE(model.parameter(name + ".gain").grad().item(), 0) << name;
    }
  }
}

TEST_P(LinearOnDevice, AHeadWithABiasIsChunkedToo) {
  nn::Linear head(5, 11);
  head.to(device());
  randomize(head);
  const Tensor x = random_tensor({2, 3, 5}, DType::fp32, device(), 1),
               targets = random_tokens({2, 3}, device(), 2, 11);
  const Variable whole = cross_entropy(head(x), targets, Reduction::sum);
  whole.backward();
  const Gradients expected = take_gradients(head);
  const Variable chunked = head.forward_cross_entropy(x, targets, Reduction::sum, {});
  chunked.backward();
  EXPECT_NEAR(chunked.item(), whole.item(), 1e-5);
  expect_gradients(head, expected, 1e-5);

  const ShapesOnly shapes;
  const int64_t rows = 16384, classes = 50257;
  nn::Linear(64, classes)
      .forward_cross_entropy(Tensor::empty({rows, 64}), Tensor::empty({rows}, DType::int32), Reduction::sum,
                             {})
      .backward();
  EXPECT_LT(shapes.counts().peak_bytes, rows * classes * 4 / 10);
}

TEST(Linear, APlainOneKeepsItsFusionsAlsoAsAReplacement) {
  nn::Gpt model = random_gpt(tiny_gpt2());
  const Tensor tokens = random_tokens({1, 4}, {}, 1);
  const auto kernel_calls = [&] {
    profile::set_enabled(true);
    model.loss(tokens, tokens).backward();
    profile::set_enabled(false);
    model.zero_grad();
    std::map<std::string, int64_t> calls;
    for (const profile::Entry& entry : profile::take()) calls[entry.name] = entry.calls;
    return calls;
  };
  profile::take();
  const std::map<std::string, int64_t> before = kernel_calls();
  EXPECT_EQ(before.at("cross_entropy"), 1);
  for (int round = 0; round < 2; ++round) {
    nn::replace_linears(model, [](const std::string& /*name*/, const nn::Linear& old) {
      return std::make_unique<nn::Linear>(old.weight(), old.bias());
    });
    EXPECT_EQ(kernel_calls(), before);
  }
  nn::replace_linears(model, doubled);
  EXPECT_EQ(kernel_calls().at("cross_entropy"), 2);
}

TEST(Linear, ReplacingASubclassIsRefusedAndChangesNothing) {
  nn::Gpt model(tiny_gpt2(), {.dtype = DType::bf16});
  nn::replace_linears(model, [](const std::string& name, const nn::Linear& old) {
    return name == "head" ? doubled(name, old) : nullptr;
  });
  EXPECT_EQ(model.parameter("head.gain").dtype(), DType::bf16);
  const int64_t count = model.parameter_count();
  EXPECT_TRUE(refuses([&] { nn::replace_linears(model, doubled); }, {"'head'", "subclass"}));
  EXPECT_EQ(model.parameter_count(), count);
  const ScratchDir dir;
  EXPECT_TRUE(
      refuses([&] { nn::export_hf_model(model, model.config(), dir.path()); }, {"custom layers", "head"}));
}

TEST(Linear, TakesAProductAndTermsInEitherOrder) {
  struct Model : nn::Module {
    nn::Linear& layer = add_module<nn::Linear>("layer", 16, 16);
  };
  std::vector<std::vector<float>> results;
  for (const bool fp8_first : {false, true}) {
    Model model;
    EXPECT_FALSE(nn::has_lora(model) || nn::uses_fp8(model));
    nn::use_fp8(model, fp8_first);
    nn::add_lora(model, {.rank = 2});
    EXPECT_TRUE(nn::has_lora(model));
    EXPECT_EQ(nn::uses_fp8(model), fp8_first);
    if (!fp8_first) nn::use_fp8(model);
    EXPECT_EQ(model.children()[0].module.get(), &model.layer);
    randomize(model);
    results.push_back(model.layer(random_tensor({3, 16}, DType::fp32, {}, 1)).value().to_vector());
    EXPECT_TRUE(refuses([&] { nn::replace_linears(model, doubled); }, {"'layer'", "adapter"}));
    EXPECT_TRUE(refuses(
        [&] {
          nn::add_lora(model, {}, {{"layer", "layer", "", 0, 16}});
        },
        {"'layer'", "adapter"}));
  }
  EXPECT_EQ(results[0], results[1]);
}

TEST(Linear, AnOldReferenceFollowsEveryReplacement) {
  struct Model : nn::Module {
    nn::Linear& layer = add_module<nn::Linear>("layer", 4, 4);
  } model;
  for (int round = 0; round < 2; ++round) {
    nn::replace_linears(model, [](const std::string& /*name*/, const nn::Linear& /*old*/) {
      return std::make_unique<nn::Linear>(4, 4, nn::LinearOptions{.bias = false});
    });
  }
  const Variable weight = model.parameter("layer.weight");
  EXPECT_TRUE(model.layer.weight().is_same(weight));
  EXPECT_FALSE(model.layer.bias().defined());
  const Tensor x = random_tensor({3, 4}, DType::fp32, {}, 1);
  EXPECT_EQ(model.layer(x).value().to_vector(), linear(x, weight).value().to_vector());
}

TEST(Linear, APackedParameterNamesItsRows) {
  const nn::Gpt model(tiny_qwen2());
  const auto parts = [&](const char* name) {
    std::string text;
    for (const RowPart& part : model.parameter(name).row_parts())
      text += fmt::format("{}{} ", part.name, part.rows);
    return text;
  };
  EXPECT_EQ(parts("blocks.1.attention.qkv.weight"), "q16 k8 v8 ");
  EXPECT_EQ(parts("blocks.1.attention.qkv.bias"), "q16 k8 v8 ");
  EXPECT_EQ(parts("blocks.1.mlp.up.weight"), "gate24 up24 ");
  EXPECT_EQ(parts("blocks.1.mlp.down.weight"), "");
  EXPECT_TRUE(refuses([] { nn::Linear(2, 4, {.parts = {{"a", 3}}}); }, {"3 rows", "[4, 2]"}));
}

TEST(Norm, CanDoWithoutAGain) {
  nn::RmsNorm norm(2, 1e-12F, /*affine=*/false);
  EXPECT_TRUE(norm.parameters().empty());
  EXPECT_LT(relative_error(norm(Tensor::from_vector({1, -7})).value(), std::vector{0.2, -1.4}), 1e-6);
}

}  // namespace
}  // namespace wg::testing
