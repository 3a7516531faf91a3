// What a training loop of the user's own gets when it says nothing.
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/lora.h>

#include "tests/optim/fixtures.h"
#include "tests/support/ranks.h"

namespace wg::optim::fixtures {
namespace {

struct OneProjection : nn::Module {
  explicit OneProjection(int64_t width) : layer(add_module<nn::Linear>("layer", width, width)) {}

  void take_step(Optimizer& optimizer) const {
    optimizer.backward(sum(layer(Tensor::full({4, layer.weight().size(1)}, 0.3, DType::bf16))));
    optimizer.step(0.1);
  }

  nn::Linear& layer;
};

TEST(OwnLoop, TheRecipeFp8IsRefusedUntilTheModelUsesIt) {
  for (const bool lora : {false, true}) {
    OneProjection model(16);
    if (lora) nn::add_lora(model, {.rank = 2});
    Parameters trained = model.parameters();
    std::erase_if(trained, [](const NamedParameter& each) { return !each.variable.requires_grad(); });
    Optimizer optimizer(trained, sgd(), {.recipe = parse_recipe("fp8")});
    const std::vector<float> before = optimizer.precise_weight(trained.back().name).to_vector();
    EXPECT_TRUE(testing::refuses([&] { model.take_step(optimizer); }, {"nn::use_fp8(model)", "bf16-master"}));
    EXPECT_EQ(optimizer.precise_weight(trained.back().name).to_vector(), before);

    optimizer.zero_grad();
    nn::use_fp8(model);
    model.take_step(optimizer);
    EXPECT_NE(optimizer.precise_weight(trained.back().name).to_vector(), before);
    nn::use_fp8(model, false);
    EXPECT_NO_THROW(model.take_step(optimizer));
  }
}

TEST(OwnLoop, TheRecipeFp8SaysSoWhenNoProjectionSuitsIt) {
  const CapturedLog log;
  const OneProjection model(15);
  Optimizer optimizer(model.parameters(), sgd(), {.recipe = parse_recipe("fp8")});
  model.take_step(optimizer);
  model.take_step(optimizer);
  EXPECT_EQ(log.count("apply to nothing"), 1);
}

TEST(OwnLoop, EachRankDrawsItsOwnMasksAndTheSameWeights) {
  const Variable ones = Variable::parameter(Tensor::full({4, 64}, 1));
  const auto mask = [&] { return dropout(ones, 0.5F).value().to_vector(); };
  const auto scoped_mask = [&] {
    const RandomScope scope({.step = 3});
    return mask();
  };
  const auto weights = [] {
    const OneProjection model(16);
    return std::pair(model.layer.weight().value().to_vector(), randn({8}).to_vector());
  };
  // Each rank runs this too, before it joins the others.
  manual_seed(5);
  const auto weights_alone = weights();
  const std::vector<float> mask_alone = mask(), scoped_alone = scoped_mask();

  testing::on_ranks(3, Device::cpu(), [&](const Ranks& ranks) {
    manual_seed(5);
    EXPECT_EQ(weights(), weights_alone);
    const std::vector<float> own = mask();
    EXPECT_EQ(own == mask_alone, ranks->rank() == 0);
    std::string text;
    for (const float value : own) text += value == 0 ? '0' : '1';
    EXPECT_EQ(std::ranges::count(ranks->all_gather_text(text, "masks"), text), 1);
    EXPECT_EQ(scoped_mask(), scoped_alone);

    const Variable y = recompute([&] { return dropout(ones, 0.5F); });
    sum(y).backward();
    EXPECT_EQ(ones.grad().to_vector(), y.value().to_vector());
  });
}

}  // namespace
}  // namespace wg::optim::fixtures
