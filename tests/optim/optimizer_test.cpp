// The optimizer on one rank: its life cycle, its memory, and what it refuses.
#include <widegrad/autograd/ops.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/copy.h>

#include "tests/optim/fixtures.h"

namespace wg::optim::fixtures {
namespace {

using testing::refuses;

WG_DEVICE_SUITE(OneRank);

TEST_P(OneRank, Fp32WeightsReachTheMastersUnrounded) {
  for (const char* recipe : {"fp32", "bf16-master", "bf16-split", "fp16-master"}) {
    const Parameters parameters = random_parameters({{7, 31}, {}, {0, 3}}, device());
    const std::vector<float> given = parameters[0].variable.value().to_vector();
    Optimizer optimizer(parameters, adamw(), {.recipe = parse_recipe(recipe)});
    optimizer.backward(loss_with(parameters, exact_grads(parameters, 1)));
    EXPECT_EQ(parameters[0].variable.dtype(), optimizer.recipe().param_dtype);
    EXPECT_EQ(parameters[0].variable.grad().dtype(), optimizer.recipe().grad_dtype);
    optimizer.step(0);
    EXPECT_EQ(optimizer.precise_weight("p0").to_vector(), given) << recipe;
    EXPECT_FALSE(parameters[0].variable.grad().defined());
  }
}

TEST_P(OneRank, WeightsLoadedLaterAreRefusedUntilAdopted) {
  const testing::ScratchDir folder;
  const Parameters parameters = random_parameters({{5}, {5}, {5}}, device());
  Optimizer optimizer(parameters, adamw());
  const std::vector<float> untouched = optimizer.precise_weight("p2").to_vector();
  kernels::fill(parameters[0].variable.value(), 3);
  EXPECT_TRUE(refuses([&] { optimizer.step(0); }, {"p0", "adopt_weights"}));
  EXPECT_TRUE(refuses([&] { optimizer.save(folder.path()); }, {"p0"}));
  optimizer.adopt_weights();
  parameters[1].variable.set_value(Tensor::full({5}, 1.001F, DType::fp32, device()));
  EXPECT_TRUE(refuses([&] { optimizer.step(0); }, {"p1"}));
  optimizer.adopt_weights();
  run_steps(optimizer, parameters, 0, 0);
  EXPECT_EQ(first_of(parameters[0].variable.value()), 3);
  EXPECT_EQ(parameters[1].variable.dtype(), DType::bf16);
  EXPECT_EQ(first_of(optimizer.precise_weight("p1")), 1.001F);
  EXPECT_EQ(optimizer.precise_weight("p2").to_vector(), untouched);
}

TEST_P(OneRank, APlainBackwardGivesTheSameStep) {
  for (const char* recipe : {"bf16-master", "fp16-master"}) {
    const CapturedLog log;
    const Parameters parameters = {filled("w", {4}, 1, device())};
    Optimizer optimizer(parameters, sgd(), {.recipe = parse_recipe(recipe)});
    for (int step = 1; step <= 2; ++step) {
      flat_loss(parameters, {0.125}).backward();
      flat_loss(parameters, {0.25}).backward();
      EXPECT_EQ(optimizer.step(1).get().grad_norm, 0.75);
    }
    EXPECT_EQ(first_of(parameters[0].variable.value()), 0.25);
    EXPECT_EQ(log.count("no loss scale"), optimizer.recipe().loss_scaling == LossScaling::dynamic ? 1 : 0);
  }
}

TEST_P(OneRank, AnUnusedParameterHasAZeroGradientNotItsLastOne) {
  const Parameters parameters = {filled("a", {3}, 0, device()), filled("b", {3}, 0, device())};
  Optimizer optimizer(parameters, sgd());
  optimizer.backward(flat_loss(parameters, {1, 2}));
  optimizer.step(1);
  optimizer.backward(flat_loss(parameters, {1}));
  optimizer.step(1);
  EXPECT_EQ(optimizer.step(1).get().grad_norm, 0);
  EXPECT_EQ(first_of(parameters[0].variable.value()), -2);
  EXPECT_EQ(first_of(parameters[1].variable.value()), -2);
}

TEST_P(OneRank, TheLossScaleFallsOnOverflowAndGrowsAfterCleanSteps) {
  const CapturedLog log;
  const Parameters parameters = {filled("w", {1}, 0, device())};
  Optimizer optimizer(parameters, sgd(), {.recipe = parse_recipe("fp16-master"), .loss_scale_interval = 2});
  std::vector<PendingStep> steps;
  for (int step = 0; step < 7; ++step) {
    optimizer.backward(flat_loss(parameters, {2}));
    steps.push_back(optimizer.step(1));
  }
  const double scales[] = {65536, 32768, 16384, 16384, 32768, 16384, 16384};
  for (int step = 0; step < 7; ++step) {
    EXPECT_EQ(steps[step].get().loss_scale, scales[step]);
    EXPECT_EQ(steps[step].get().skipped, scales[step] > 16384);
    EXPECT_TRUE(steps[step].ready());
  }
  EXPECT_EQ(log.count("skipped"), 3);
  EXPECT_EQ(parameters[0].variable.item(), -8);

  // fp16 holds nothing below 2^-24, but the scaled gradient does not underflow.
  optimizer.backward(flat_loss(parameters, {0x1p-30}));
  EXPECT_EQ(optimizer.step(0).get().grad_norm, 0x1p-30);
}

TEST_P(OneRank, TooManySkippedStepsInARowThrow) {
  const CapturedLog log;
  const Parameters parameters = {filled("w", {1}, 0, device())};
  Optimizer optimizer(parameters, adamw(), {.max_skipped_steps = 3});
  const auto step = [&](double grad) {
    optimizer.backward(flat_loss(parameters, {grad}));
    return optimizer.step(1).get();
  };
  for (const double grad : {NAN, INFINITY, 1.0F, NAN, -INFINITY}) EXPECT_EQ(step(grad).skipped, grad != 1);
  EXPECT_THROW(step(NAN), Error);
  EXPECT_EQ(log.count("step 6 skipped"), 1);
  EXPECT_NEAR(first_of(optimizer.precise_weight("w")), -1, 1e-6);
}

TEST_P(OneRank, AStepAllocatesNothing) {
  for (const auto& [name, recipe] : recipe_presets()) {
    const Parameters parameters = random_parameters({{9, 30}, {30}}, device());
    Optimizer optimizer(parameters, adamw(), {.recipe = recipe, .clip = 1, .diagnostics = true});
    optimizer.backward(flat_loss(parameters, {0.5}));
    reset_peak_memory(device());
    const MemoryStats before = memory_stats(device());
    optimizer.step(1e-3);
    EXPECT_EQ(memory_stats(device()).peak_bytes, before.live_bytes) << name;
    EXPECT_EQ(memory_stats(device()).system_allocations, before.system_allocations) << name;
  }
}

TEST_P(OneRank, SettingUpPeaksAtTheFinalSizeAndTearingDownKeepsTheWeights) {
  const int64_t base = memory_stats(device()).live_bytes;
  const Parameters parameters = random_parameters(std::vector<Shape>(16, {8192}), device());
  reset_peak_memory(device());
  auto optimizer = std::make_unique<Optimizer>(parameters, adamw(), Options{.bucket_elements = 16384});
  const StateBytes bytes = optimizer->state_bytes();
  EXPECT_EQ(bytes.total(), 18 * 16 * 8192);
  EXPECT_LT(memory_stats(device()).peak_bytes - base, bytes.total() * 1.005);
  optimizer.reset();
  EXPECT_EQ(memory_stats(device()).live_bytes - base, bytes.weights);
}

TEST_P(OneRank, ANewOptimizerCanReplaceALiveOne) {
  const Parameters parameters = {filled("w", {2}, 0, device())};
  Optimizer optimizer(parameters, adamw());
  optimizer = Optimizer(parameters, sgd(), {.recipe = parse_recipe("bf16-grads")});
  optimizer.backward(flat_loss(parameters, {3}));
  optimizer.step(1);
  EXPECT_EQ(first_of(parameters[0].variable.value()), -3);
}

TEST_P(OneRank, RefusesStepsThatWouldBeWrong) {
  const Parameters parameters = {filled("w", {2}, 0, device())};
  Optimizer optimizer(parameters, sgd());
  optimizer.backward(flat_loss(parameters, {1}));
  EXPECT_TRUE(refuses([&] { optimizer.backward(flat_loss(parameters, {1})); }, {"last micro-batch"}));
  flat_loss(parameters, {1}).backward();
  EXPECT_TRUE(refuses([&] { optimizer.step(1); }, {"plain backward"}));
  optimizer.zero_grad();
  EXPECT_TRUE(refuses([&] { optimizer.backward(parameters[0].variable * 2.0F); }, {"one number"}));
  EXPECT_TRUE(refuses([&] { optimizer.backward(flat_loss(parameters, {1}), INFINITY, true); }, {"weight"}));
  for (const double lr : {-1.0, 1e300, std::nan("")})
    EXPECT_TRUE(refuses([&] { optimizer.step(lr); }, {"learning rate"}));
  EXPECT_TRUE(refuses([&] { optimizer.enqueue_step(); }, {"begin_step"}));
  EXPECT_TRUE(refuses([&] { optimizer.end_step(); }, {"begin_step"}));
  EXPECT_TRUE(refuses([&] { optimizer.diagnostics(); }, {"Options::diagnostics"}));
  EXPECT_TRUE(refuses([&] { optimizer.moment("w", "m"); }, {"no moment 'm'"}));
  EXPECT_TRUE(refuses([&] { optimizer.precise_weight("x"); }, {"no parameter 'x'"}));
  parameters[0].variable.set_requires_grad(false);
  EXPECT_TRUE(refuses([&] { optimizer.step(1); }, {"'w' was frozen"}));
  parameters[0].variable.set_requires_grad(true);
  optimizer.backward(flat_loss(parameters, {5}));
  optimizer.step(1);
  EXPECT_EQ(first_of(parameters[0].variable.value()), -5);
}

TEST_P(OneRank, AReplacedOptimizerCannotStepOnStaleGradients) {
  const Parameters parameters = {filled("w", {2}, 0, device())};
  Optimizer older(parameters, sgd());
  const Optimizer newer(parameters, sgd());
  older.adopt_weights();
  older.backward(flat_loss(parameters, {3}));
  EXPECT_TRUE(refuses([&] { older.step(1); }, {"newer optimizer", "'w'"}));
  const Optimizer moved = std::move(older);
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  EXPECT_TRUE(refuses([&] { older.step(1); }, {"moved from"}));
}

TEST_P(OneRank, AnotherOptimizersPassCountsUnlessItIsScaledOrLate) {
  const auto with_recipes = [&](const char* first, const char* second, const auto& body) {
    const Parameters both = {filled("a", {1}, 0, device()), filled("b", {1}, 0, device())};
    Optimizer a({both[0]}, sgd(), {.recipe = parse_recipe(first)}),
        b({both[1]}, sgd(), {.recipe = parse_recipe(second)});
    a.backward(flat_loss(both, {0.25, 0.5}), 0.5, true);
    a.step(1);
    body(both, a, b);
  };
  with_recipes("fp32", "fp32", [](const Parameters& both, Optimizer& a, Optimizer& b) {
    b.backward(flat_loss(both, {1, 1}), 1.0, true);
    EXPECT_EQ(b.step(0).get().grad_norm, 1.25);
    a.zero_grad();
    b.backward(flat_loss(both, {1, 1}), 1.0, true);
    a.backward(flat_loss(both, {1, 1}), 1.0, true);
    EXPECT_TRUE(refuses([&] { b.step(0); }, {"another optimizer", "last micro-batch"}));
  });
  const auto refused = [](const Parameters& /*both*/, Optimizer& /*a*/, Optimizer& b) {
    EXPECT_TRUE(refuses([&] { b.step(0); }, {"another optimizer", "loss scale"}));
  };
  with_recipes("fp16-master", "fp32", refused);
  with_recipes("fp32", "fp16-master", refused);
}

TEST_P(OneRank, TearingDownReleasesAParameterWhoseWeightsWereReplaced) {
  const Parameters parameters = {filled("w", {2}, 0, device())};
  const Variable& w = parameters[0].variable;
  const int64_t before = memory_stats(device()).live_bytes;
  {
    const Optimizer optimizer(parameters, sgd());
    w.set_value(kernels::cast(w.value(), DType::fp32));
  }
  EXPECT_EQ(memory_stats(device()).live_bytes, before);
  EXPECT_NO_THROW(w.set_grad_dtype(DType::bf16));
}

TEST_P(OneRank, RefusesPartialGradientsAndOnesClearedTooLate) {
  const Parameters parameters = {filled("a", {2}, 0, device()), filled("b", {2}, 0, device())};
  Optimizer optimizer(parameters, sgd());
  const Variable hidden = parameters[0].variable * 2.0F;
  hidden.on_grad([](const Tensor& /*gradient*/) { throw OutOfMemory("full"); });
  EXPECT_THROW(optimizer.backward(sum(hidden + parameters[1].variable)), OutOfMemory);
  EXPECT_TRUE(refuses([&] { optimizer.step(1); }, {"partial", "zero_grad"}));
  optimizer.zero_grad();

  optimizer.backward(flat_loss(parameters, {1, 1}));
  parameters[1].variable.zero_grad();
  EXPECT_TRUE(refuses([&] { optimizer.step(1); }, {"'b' was cleared"}));
  optimizer.zero_grad();

  optimizer.backward(flat_loss(parameters, {3, 5}));
  optimizer.step(1);
  EXPECT_EQ(first_of(parameters[0].variable.value()), -3);
  EXPECT_EQ(first_of(parameters[1].variable.value()), -5);
}

TEST(OptimizerSetup, RefusesBadArgumentsBeforeTouchingAParameter) {
  const NamedParameter a = filled("a", {2}, 0, {}), b = filled("b", {2}, 0, {}),
                       half = filled("half", {2}, 0, {});
  half.variable.set_grad_dtype(DType::fp16);
  const auto refused = [](const Parameters& parameters, const Options& options, const std::string& reason) {
    return refuses([&] { Optimizer(parameters, adamw(), options); }, {reason});
  };
  EXPECT_TRUE(refused({}, {}, "no parameter to train"));
  EXPECT_TRUE(refused({a, {"a", b.variable}}, {}, "two parameters are named 'a'"));
  EXPECT_TRUE(refused({a, {"twice", b.variable * 2.0F}}, {}, "'twice' is not a parameter"));
  EXPECT_TRUE(refused({a, {"none", {}}}, {}, "'none' is not a parameter"));
  EXPECT_TRUE(refused({a, half}, {}, "loss scaling"));
  EXPECT_TRUE(refused({a}, {.recipe = {.param_dtype = DType::fp32}}, "their own master"));
  EXPECT_TRUE(refused({a}, {.weight_decay = NAN}, "weight_decay"));
  EXPECT_TRUE(refused({a}, {.clip = -1}, "clip"));
  EXPECT_TRUE(refused({a}, {.groups = {{{b}}}}, "'b', which is not among"));
  EXPECT_TRUE(refused({a}, {.groups = {{{a}}, {{a}}}}, "two groups"));
  EXPECT_TRUE(refused({a}, {.bucket_elements = 0}, "bucket_elements"));
  EXPECT_TRUE(refused({a}, {.initial_loss_scale = 0}, "initial_loss_scale"));
  EXPECT_TRUE(refuses([&] { Optimizer({a}, Rule{}); }, {"needs a rule"}));
  EXPECT_TRUE(refuses([] { adamw({.beta2 = 1}); }, {"beta2"}));
  EXPECT_TRUE(refuses([] { adamw({.epsilon = 0}); }, {"epsilon"}));
  EXPECT_TRUE(refuses([] { sgd({.momentum = -1}); }, {"momentum"}));
  EXPECT_EQ(a.variable.dtype(), DType::fp32);
}

TEST(OptimizerSetup, ARecipesGradDtypeYieldsToAParametersOwnAndEndsWithTheOptimizer) {
  const Parameters parameters = {filled("usual", {2}, 1, {}),
                                 {"own", Variable::parameter(Tensor::zeros({2}), DType::fp32)}};
  {
    Optimizer optimizer(parameters, sgd(), {.recipe = parse_recipe("fp16-master")});
    EXPECT_EQ(parameters[0].variable.grad_dtype(), DType::fp16);
    EXPECT_EQ(parameters[1].variable.grad_dtype(), DType::fp32);
    optimizer.backward(flat_loss(parameters, {0.125, 0.125}));
  }
  // That gradient carried the loss scale.
  EXPECT_FALSE(parameters[0].variable.grad().defined());
  flat_loss(parameters, {1e-10, 1}).backward();
  EXPECT_EQ(first_of(parameters[0].variable.grad()), 1e-10F);
}

TEST(OptimizerSetup, WarnsOnceOfParametersThatNothingTrains) {
  const Parameters parameters = random_parameters({{2}, {3, 5}}, {});
  for (const bool frozen : {false, true}) {
    parameters[1].variable.set_requires_grad(!frozen);
    const CapturedLog log;
    Optimizer optimizer({parameters[0]}, sgd());
    run_steps(optimizer, parameters, 1, 2);
    EXPECT_EQ(log.count("1 parameter(s) that no optimizer trains, such as one of shape [3, 5]"),
              frozen ? 0 : 1);
  }
}

TEST_P(OneRank, AStepAfterAPlainBackwardThatThrewIsRefused) {
  const Parameters parameters = random_parameters({{5}, {5}}, device());
  Optimizer optimizer(parameters, adamw());
  const Variable early = parameters[0].variable * 2;
  early.on_grad([](const Tensor& /*grad*/) { fail("halfway"); });
  EXPECT_THROW((sum(early) + sum(parameters[1].variable)).backward(), Error);
  EXPECT_TRUE(refuses([&] { optimizer.step(0.1); }, {"backward() of this step failed", "zero_grad()"}));
  optimizer.zero_grad();
  sum(parameters[1].variable).backward();
  EXPECT_NEAR(optimizer.step(0.1).get().grad_norm, std::sqrt(5), 1e-5);
}

}  // namespace
}  // namespace wg::optim::fixtures
