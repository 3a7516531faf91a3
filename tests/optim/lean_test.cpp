// Moments in 8 bits, a byte for a master, and parameters with a dtype of their own.
#include <cfloat>

#include <widegrad/optim/muon.h>
#include <widegrad/optim/saved_state.h>

#include "tests/optim/fixtures.h"
#include "tests/support/ranks.h"

namespace wg::optim::fixtures {
namespace {

using kernels::kMomentGroup;

WG_DEVICE_SUITE(Lean);

Options lean_options() { return {.recipe = parse_recipe("bf16-lean")}; }

struct Coded {
  std::vector<int8_t> codes;
  std::vector<double> scales, values;
};

/// What becomes of `values` as a moment. SGD's first velocity is its gradient.
Coded coded(const std::vector<float>& values, Device device) {
  const int64_t count = std::ssize(values);
  const Parameters parameters = {filled("p", {count}, 0, device)};
  Optimizer optimizer(parameters, sgd({.momentum = 0.5}), lean_options());
  optimizer.backward(loss_with(parameters, {Tensor::from_vector(values).to(device)}));
  EXPECT_FALSE(optimizer.step(0).get().skipped);
  const testing::ScratchDir folder;
  optimizer.save(folder.path());
  const SafetensorsReader file(folder / state_file_name(0));
  return {file.read("p:velocity:0").to_vector<int8_t>(), file.read("p:velocity.scale:0").to_vector<double>(),
          optimizer.moment("p", "velocity").to_vector<double>()};
}

/// The least number with 8 significant bits that is not below x.
double bf16_above(double x) {
  const double unit = std::ldexp(1, std::ilogb(x) - 7);
  return std::ceil(x / unit) * unit;
}

TEST_P(Lean, CodesAreThoseOfTheFormulasInFp64) {
  // Over two chunks, and with a short last group. Every other group has no negative value.
  std::vector<float> values = testing::random_tensor({9001}, DType::fp32, {}, 3).to_vector();
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t group = i / kMomentGroup;
    values[i] = std::ldexp(group % 2 == 0 ? values[i] : values[i] * values[i], int(group % 40) - 30);
  }
  const Coded got = coded(values, device());
  ASSERT_EQ(got.scales.size(), 282U);
  double bias = 0;
  for (size_t group = 0; group < got.scales.size(); ++group) {
    const size_t begin = group * kMomentGroup, end = std::min(begin + kMomentGroup, values.size());
    const auto [low, high] = std::ranges::minmax(std::span(values).subspan(begin, end - begin));
    const bool roots = low >= 0;
    const double scale = bf16_above(roots ? std::sqrt(double{high}) : std::max(-low, high));
    ASSERT_EQ(got.scales[group], roots ? -scale : scale) << group;
    for (size_t i = begin; i < end; ++i) {
      const double x = values[i], code = got.codes[i];
      const double exact =
          roots ? std::max(254 * std::sqrt(x) / scale, 1.0) - 127 : 254 * x / (scale + std::abs(x));
      ASSERT_LT(std::abs(code - exact), 1.0001) << i;
      bias += (code - exact) * (x < 0 ? -1 : 1);
      const double value =
          roots ? std::pow((code + 127) / 254 * scale, 2) : code / (254 - std::abs(code)) * scale;
      ASSERT_NEAR(got.values[i], value, 1e-6 * std::abs(value)) << i;
    }
  }
  EXPECT_NEAR(bias / double(values.size()), 0, 0.015);
}

TEST_P(Lean, ZerosStayZeroAndTinyValuesSurvive) {
  std::vector<float> values(4 * kMomentGroup);
  values[32] = 1;
  values[33] = 1e-30F;
  values[64] = 1e-37F;
  values[96] = -1e-29F;
  values[97] = 2e-29F;
  const Coded got = coded(values, device());
  EXPECT_EQ(got.scales[0], 0);
  EXPECT_NEAR(got.values[33], 1 / (254.0 * 254), 1e-9) << "a rule may divide by it";
  for (size_t i = 0; i < values.size(); ++i) {
    if (i == 33) continue;
    EXPECT_NEAR(got.values[i], values[i], 0.03 * std::abs(values[i])) << i;
  }
}

TEST_P(Lean, AMomentThatIsNotFiniteSpoilsOnlyItself) {
  const Parameters parameters = {filled("p", {2 * kMomentGroup}, 1e30, device())};
  std::vector<float> weights(2 * kMomentGroup, 1e-30F);
  weights[1] = 1e30F;
  weights[40] = weights[41] = -1e30F;
  weights[42] = -weights[42];
  parameters[0].variable.set_value(Tensor::from_vector(weights).to(device()));
  // The gradient is finite, so the step is taken, and SGD's decay overflows in the velocity.
  Options options = lean_options();
  options.groups = {{.parameters = parameters, .weight_decay = 1e30}};
  Optimizer optimizer(parameters, sgd({.momentum = 0.5}), options);
  optimizer.backward(flat_loss(parameters, {0}));
  ASSERT_FALSE(optimizer.step(0).get().skipped);
  const std::vector<float> got = optimizer.moment("p", "velocity").to_vector();
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::abs(weights[i]) > 1) {
      EXPECT_TRUE(std::isnan(got[i])) << i;
    } else {
      EXPECT_NEAR(got[i], 1e30 * weights[i], 0.02) << i;
    }
  }
}

TEST(MomentCodes, TheLargestAndSmallestFloatsStayFinite) {
  for (const float x : {FLT_MAX, -FLT_MAX, FLT_TRUE_MIN, -FLT_TRUE_MIN}) {
    kernels::GroupRange range;
    range.add(x);
    const auto back = [&](const auto& codes) { return decode_moment(codes, encode_moment(codes, x, 0.5F)); };
    const float got =
        x > 0 ? back(kernels::RootCodes{range.scale()}) : back(kernels::SignedCodes{range.scale()});
    EXPECT_NEAR(got, x, 0.01 * std::abs(x) + FLT_MIN) << x;
  }
}

TEST_P(Lean, ASlowAverageAndSmallUpdatesAreRightOnAverage) {
  // Each step moves v by less than half a code, and a weight by less than half its last bit.
  const int steps = device().is_cpu() ? 2000 : 200;
  const auto means = [&](const char* recipe) {
    const Parameters parameters = {filled("p", {1024}, 1, device())};
    std::vector<float> first(1024, 0.5F), later(1024, 0.01F);
    for (size_t i = 0; i < first.size(); i += kMomentGroup) first[i] = later[i] = 1;
    Optimizer optimizer(parameters, adamw({.beta2 = 0.999}), {.recipe = parse_recipe(recipe)});
    for (int step = 0; step < steps; ++step) {
      optimizer.backward(
          loss_with(parameters, {Tensor::from_vector(step < steps / 2 ? first : later).to(device())}));
      optimizer.step(4e-6);
    }
    std::pair<double, double> sums;
    for (const double v : optimizer.moment("p", "v").to_vector<double>()) sums.first += v;
    for (const double weight : optimizer.precise_weight("p").to_vector<double>()) sums.second += 1 - weight;
    return sums;
  };
  const auto got = means("bf16-lean"), expected = means("bf16-master");
  EXPECT_NEAR(got.first / expected.first, 1, 0.03);
  EXPECT_NEAR(got.second / expected.second, 1, 0.03);
}

TEST_P(Lean, ItTakesUnder9Point2BytesByTheAllocatorsCount) {
  const int64_t before = memory_stats(device()).live_bytes, count = 300 * 1000;
  const Parameters parameters = {filled("p", {300, 1000}, 1, device())};
  Optimizer optimizer(parameters, adamw(), lean_options());
  optimizer.backward(flat_loss(parameters, {1}));
  optimizer.step(1e-3).get();
  EXPECT_NEAR(double(memory_stats(device()).live_bytes - before) / count, 9.15, 0.05);
}

/// With Muon, an fp32 weight, a frozen one, and sizes that end within a group.
struct Mixed {
  Mixed(Device device, Sharding sharding, const Ranks& ranks)
      : parameters(random_parameters({{20, 33}, {77}, {13, 41}, {9, 50}, {5}}, device)) {
    for (size_t i = 1; i < 4; ++i) parameters[i].name = fmt::format("blocks.{}.p{}", i / 2, i);
    parameters[1].variable.keep_dtype(DType::fp32);
    parameters[4].variable.keep_dtype(DType::fp32);
    parameters[4].variable.set_requires_grad(false);
    Options options = lean_options();
    options.sharding = sharding;
    options.groups = {{.parameters = {parameters[2]}, .rule = muon()}};
    optimizer.emplace(parameters, adamw(), options, ranks);
  }

  Parameters parameters;
  std::optional<Optimizer> optimizer;
};

TEST_P(Lean, ItsStateMovesBitForBitBetweenStagesAndRanks) {
  const auto folder = [](int step) { return testing::shared_dir() / std::to_string(step); };
  const auto take_step = [&](int step, Sharding sharding, const Ranks& ranks) {
    Mixed run(device(), sharding, ranks);
    if (step > 1) run.optimizer->load(folder(step - 1));
    run_steps(*run.optimizer, run.parameters, step, step, ranks->rank());
    run.optimizer->save(folder(step));
  };
  if (!testing::on_ranks(2, device(), [&](const Ranks& ranks) { take_step(1, {3, true}, ranks); })) return;
  if (!testing::on_ranks(3, device(), [&](const Ranks& ranks) { take_step(2, {2}, ranks); })) return;
  if (!testing::on_ranks(4, device(), [&](const Ranks& ranks) { take_step(3, {1, true}, ranks); })) return;
  take_step(4, {}, dist::Communicator::alone(device()));

  Mixed unbroken(device(), {}, {});
  run_steps(*unbroken.optimizer, unbroken.parameters, 1, 4);
  EXPECT_EQ(unbroken.optimizer->save(folder(0)).checksum, file_checksum(folder(4) / state_file_name(0)));
  EXPECT_EQ(unbroken.parameters[1].variable.dtype(), DType::fp32);
  EXPECT_EQ(unbroken.parameters[0].variable.dtype(), DType::bf16);
  EXPECT_EQ(SavedState(folder(4)).weight("p4").to_vector(),
            testing::random_tensor({5}, DType::fp32, {}, 104).to_vector());
}

TEST(OwnDtype, A16BitWeightAmongFp32OnesGetsAMasterAndIsHeldToOnALoad) {
  const Options options = {.recipe = parse_recipe("fp32")};
  const Parameters parameters = {filled("p", {4}, 1, {})};
  parameters[0].variable.keep_dtype(DType::bf16);
  Optimizer optimizer(parameters, sgd(), options);
  optimizer.backward(flat_loss(parameters, {1}));
  optimizer.step(0x1p-20);
  EXPECT_EQ(parameters[0].variable.dtype(), DType::bf16);
  EXPECT_EQ(first_of(optimizer.precise_weight("p")), 1 - 0x1p-20F);
  const testing::ScratchDir folder;
  optimizer.save(folder.path());
  EXPECT_TRUE(
      testing::refuses([&] { Optimizer({filled("p", {4}, 1, {})}, sgd(), options).load(folder.path()); },
                       {"'p' was saved in bf16, not fp32"}));
}

}  // namespace
}  // namespace wg::optim::fixtures
