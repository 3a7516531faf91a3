#include <widegrad/nn/hugging_face.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/optimizer.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(GptTraining);

struct TrainingCurve {
  std::vector<double> losses, norms;
};

TrainingCurve train_briefly(const nn::GptConfig& config, const char* recipe, Device device) {
  nn::Gpt model = random_gpt(config, {.device = device, .dropout = 0.1F});
  optim::Optimizer optimizer(model.parameters(), optim::adamw(),
                             {.recipe = optim::parse_recipe(recipe), .weight_decay = 0.1, .clip = 1});
  const Tensor tokens = random_tokens({2, 8}, device, 1), targets = random_tokens({2, 8}, device, 2);
  manual_seed(1);
  TrainingCurve curve;
  for (int step = 0; step < 5; ++step) {
    const Variable loss = model.loss(tokens, targets);
    optimizer.backward(loss);
    curve.losses.push_back(loss.item());
    curve.norms.push_back(optimizer.step(1e-3).get().grad_norm);
  }
  return curve;
}

TEST_P(GptTraining, FollowsFp32OnTheCpu) {
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_qwen3()}) {
    const TrainingCurve expected = train_briefly(config, "fp32", Device::cpu());
    EXPECT_LT(expected.losses.back(), expected.losses.front() - 0.1);
    for (const auto& [recipe, tolerance] : {std::pair{"fp32", 1e-5}, std::pair{"bf16-master", 2e-2}}) {
      const TrainingCurve curve = train_briefly(config, recipe, device());
      for (size_t step = 0; step < expected.losses.size(); ++step) {
        EXPECT_NEAR(curve.losses[step] / expected.losses[step], 1, tolerance) << recipe << " " << step;
        EXPECT_NEAR(curve.norms[step] / expected.norms[step], 1, tolerance) << recipe << " " << step;
      }
    }
  }
}

TEST_P(GptTraining, LoadedWeightsSurviveTheFirstStep) {
  const ScratchDir dir;
  const nn::Gpt saved = random_gpt(tiny_gpt2());
  nn::export_hf_model(saved, saved.config(), dir.path());
  const Tensor tokens = random_tokens({1, 4}, device(), 1);
  const auto step = [&](nn::Gpt& model, optim::Optimizer& optimizer) {
    optimizer.backward(model.loss(tokens, tokens));
    optimizer.step(0).get();
  };

  nn::Gpt early = nn::load_hf_model(dir.path(), {.device = device()});
  optim::Optimizer after(early.parameters(), optim::adamw());
  step(early, after);
  for (const auto& [name, variable] : saved.parameters()) {
    EXPECT_EQ(after.precise_weight(name).to_vector(), variable.value().to_vector()) << name;
  }

  nn::Gpt late(tiny_gpt2(), {.device = device()});
  optim::Optimizer before(late.parameters(), optim::adamw());
  nn::load_hf_weights(late, late.config(), dir.path());
  EXPECT_TRUE(refuses([&] { before.step(0); }, {"adopt_weights"}));
  before.adopt_weights();
  step(late, before);
  expect_same_weights(late, early);
}

}  // namespace
}  // namespace wg::testing
