// Stages 2 and 3, and offloading: they train as stage 1 does, in less memory.
#include <thread>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/core/graph.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/optim/muon.h>
#include <widegrad/optim/saved_state.h>

#include "tests/optim/fixtures.h"
#include "tests/support/ranks.h"

namespace wg::optim::fixtures {
namespace {

using testing::on_ranks;
using testing::refuses;
using testing::relative_error;

WG_DEVICE_SUITE(Sharded);

/// All but the default.
std::vector<Sharding> shardings(Device device) {
  if (device.is_cpu()) return {{2}, {3}};
  return {{2}, {3}, {1, true}, {2, true}, {3, true}};
}

std::string name_of(Sharding sharding) {
  return fmt::format("stage {}{}", sharding.zero, sharding.offload ? ", offloaded" : "");
}

/// Six blocks between a table and a gain. The table is also the head.
struct Stack {
  static constexpr int64_t kBlocks = 6, kWidth = 4;

  explicit Stack(Device device) : parameters(random_parameters(shapes(), device)) {
    parameters.front().name = "table";
    for (int b = 1; b <= kBlocks; ++b) parameters[b].name = fmt::format("blocks.{}.weight", b);
    parameters.back().name = "gain";
  }
  static std::vector<Shape> shapes() {
    std::vector<Shape> all(1 + kBlocks, {kWidth, kWidth});
    all.push_back({kWidth});
    return all;
  }

  /// Runs the blocks in `route`: some recomputed, and some through a view of their weight.
  Variable loss(const std::vector<int>& route) const {
    Variable x = sin(parameters.front().variable);
    for (const int b : route) {
      const Variable w = parameters[b].variable;
      const auto block = [x, w, b] {
        return x + tanh(b % 2 == 0 ? linear(x, w) : matmul(x, transpose(w, 0, 1))) * 0.3F;
      };
      x = b % 3 == 0 ? recompute(block) : block();
    }
    return sum(cos(linear(x * parameters.back().variable, parameters.front().variable) * 0.2F));
  }

  Parameters parameters;
};

/// Each step's micro-batches are dealt out to the ranks, which so differ in how many they get and in the
/// blocks that they use. The gradient is that of plain backward passes through a twin with no optimizer.
void check_any_route(const Ranks& ranks, Sharding sharding) {
  const std::vector<int> in_order = {1, 2, 3, 4, 5, 6};
  const std::vector<std::vector<std::vector<int>>> steps = {{in_order, {1, 3, 2, 4, 6, 5}, {2, 5}, {}},
                                                            {{6, 5, 4, 3, 2, 1}},
                                                            {},
                                                            {{1, 2, 3, 4, 1, 2, 3, 4}, in_order}};
  const CapturedLog quiet;
  const Stack stack(ranks->device());
  Optimizer optimizer(stack.parameters, sgd(), {.recipe = parse_recipe("fp32"), .sharding = sharding}, ranks);
  const Stack twin(ranks->device());
  for (const auto& routes : steps) {
    for (size_t i = 0; i < routes.size(); ++i) {
      twin.loss(routes[i]).backward();
      if (int(i) % ranks->size() == ranks->rank())
        optimizer.backward(stack.loss(routes[i]), 1.0, i + ranks->size() >= routes.size());
    }
    const PendingStep pending = optimizer.step(0.125);
    double squares = 0;
    for (const auto& [name, variable] : twin.parameters) {
      if (!variable.grad().defined()) continue;
      for (const double g : variable.grad().to_vector<double>()) squares += g * g;
      kernels::affine_into({variable.value(), true}, variable.grad(), -0.125);
      variable.zero_grad();
    }
    EXPECT_NEAR(pending.get().grad_norm, std::sqrt(squares), 1e-5 * std::sqrt(squares));
  }
  for (const auto& [name, variable] : twin.parameters)
    EXPECT_LT(relative_error(optimizer.precise_weight(name), variable.value()), 1e-5) << name;

  // Straight after a step, and on the last rank alone.
  with_weights(stack.parameters, *ranks, [&] {
    const NoGrad no_grad;
    for (int i = 0; i < 2 && ranks->rank() == ranks->size() - 1; ++i)
      EXPECT_NEAR(stack.loss(in_order).item(), twin.loss(in_order).item(), 1e-4);
  });
}

/// With a frozen parameter, an unused one and one with its own grad dtype.
std::vector<uint32_t> trained_bits(const Recipe& recipe, Device device, const Ranks& ranks,
                                   Sharding sharding) {
  const CapturedLog quiet;
  const int rank = ranks ? ranks->rank() : 0;
  const Parameters parameters = random_parameters({{9, 31}, {29}, {3, 5}, {2, 2}}, device, 1 + rank);
  parameters[1].variable.set_grad_dtype(recipe.grad_dtype == DType::fp32 ? DType::bf16 : DType::fp32);
  parameters[2].variable.set_requires_grad(false);
  Optimizer optimizer(parameters, adamw(), {.recipe = recipe, .weight_decay = 0.1, .sharding = sharding},
                      ranks);
  for (int step = 1; step <= 2; ++step) {
    for (int i = 0; i < step && rank == 0; ++i) {
      std::vector<Tensor> grads = exact_grads(parameters, 2 * step + i);
      grads[3] = {};
      optimizer.backward(loss_with(parameters, grads), 0.5, i == step - 1);
    }
    optimizer.step(1e-2);
  }
  return state_bits(optimizer, parameters);
}

void check_sums_and_clipping(const Ranks& ranks, Sharding sharding) {
  const Device device = ranks->device();
  const Parameters wide = {filled("w0", {1}, 0, device)};
  Optimizer summing(wide, sgd(), {.sharding = sharding}, ranks);
  // bf16 holds neither 257 nor 259.
  for (int i = 0; i < (ranks->rank() == 0 ? 1 : 3); ++i)
    summing.backward(flat_loss(wide, {ranks->rank() == 0 ? 256.0 : 1.0}), 1.0, ranks->rank() == 0 || i == 2);
  EXPECT_EQ(summing.step(1).get().grad_norm, 259);

  const Parameters parameters = {filled("a", {1}, 0, device), filled("b", {1}, 0, device)};
  Optimizer optimizer(parameters, adamw(), {.clip = 1, .sharding = sharding}, ranks);
  optimizer.backward(flat_loss(parameters, {3, 4}));
  EXPECT_EQ(optimizer.step(1e-3).get().grad_norm, 5);
  EXPECT_NEAR(first_of(optimizer.moment("a", "m")), 0.06, 1e-7);
  EXPECT_NEAR(first_of(optimizer.moment("b", "m")), 0.08, 1e-7);

  const CapturedLog log;
  const std::vector<uint32_t> before = state_bits(optimizer, parameters);
  const double bad = ranks->rank() == 1 ? INFINITY : 0.1;
  for (const auto& grads : {std::vector{bad, 0.1}, {0.1, bad}}) {  // Each rank owns one of the two.
    optimizer.backward(flat_loss(parameters, grads));
    EXPECT_TRUE(optimizer.step(1).get().skipped);
    EXPECT_TRUE(state_bits(optimizer, parameters) == before);
  }
  optimizer.backward(flat_loss(parameters, {3, 4}));
  EXPECT_EQ(optimizer.step(1e-3).get().grad_norm, 5);
}

void check_hooks(const Ranks& ranks, Sharding sharding) {
  const Parameters parameters = {filled("w0", {256}, 0, ranks->device())};
  Optimizer optimizer(parameters, sgd(), {.sharding = sharding}, ranks);
  parameters[0].variable.on_grad([&](const Tensor& grad) { kernels::fill(grad, 1 + ranks->rank()); });
  optimizer.backward(flat_loss(parameters, {100}));
  const auto halve = [&](const Gradients& all) {
    EXPECT_EQ(all.at("w0").to_vector(), std::vector<float>(256, 3));
    if (ranks->rank() == 0) kernels::fill(all.at("w0"), 1.5 + first_of(parameters[0].variable.value()));
  };
  EXPECT_EQ(optimizer.step(1, halve).get().grad_norm, 24);
  EXPECT_EQ(parameters[0].variable.value().to_vector(), std::vector<float>(256, -1.5));
}

/// A step that is dropped, after a failure on one rank, leaves nothing behind.
void check_dropped_step(const Ranks& ranks, Sharding sharding) {
  const Parameters parameters = {filled("w0", {256}, 1, ranks->device()),
                                 filled("w1", {256}, 1, ranks->device())};
  Optimizer optimizer(parameters, sgd(), {.sharding = sharding}, ranks);
  const Variable early = parameters[0].variable * 2;
  const Variable loss = sum(early * parameters[1].variable);
  if (ranks->rank() == 0) {
    early.on_grad([](const Tensor& /*grad*/) { refuse("the hook failed"); });
    EXPECT_TRUE(refuses([&] { optimizer.backward(loss); }, {"the hook failed"}));
    EXPECT_TRUE(refuses([&] { optimizer.step(1); }, {"zero_grad() on every rank"}));
  } else {
    optimizer.backward(loss);
  }
  optimizer.zero_grad();
  optimizer.backward(flat_loss(parameters, {0, 0.25}));
  EXPECT_EQ(optimizer.step(1).get().grad_norm, 4);
  EXPECT_THROW(ranks->rank() == 0 ? optimizer.zero_grad() : void(optimizer.step(1)), Error);
}

TEST_P(Sharded, AnyRouteOnOneRank) {
  for (const Sharding sharding : shardings(device())) {
    SCOPED_TRACE(name_of(sharding));
    check_any_route(dist::Communicator::alone(device()), sharding);
  }
}

TEST_P(Sharded, RanksMayTakeAnyRoutesWithAnyRecipe) {
  on_ranks(3, device(), [](const Ranks& ranks) {
    const std::vector<Sharding> all = shardings(device());
    for (const Sharding sharding : all) {
      SCOPED_TRACE(name_of(sharding));
      if (sharding.zero > 1) check_any_route(ranks, sharding);
    }
    size_t turn = 0;
    for (const auto& [name, recipe] : recipe_presets()) {
      const std::vector<uint32_t> expected = trained_bits(recipe, device(), nullptr, {});
      for (const Sharding sharding : {all[turn++ % (all.size() - 1)], all.back()})
        EXPECT_TRUE(trained_bits(recipe, device(), ranks, sharding) == expected)
            << name << ", " << name_of(sharding);
    }
  });
}

TEST_P(Sharded, SumsClippingSkippingAndHooksAreAsAtStage1) {
  on_ranks(2, device(), [](const Ranks& ranks) {
    for (const Sharding sharding : shardings(device())) {
      SCOPED_TRACE(name_of(sharding));
      check_sums_and_clipping(ranks, sharding);
      check_hooks(ranks, sharding);
      if (sharding.zero > 1) check_dropped_step(ranks, sharding);
    }
  });
}

TEST_P(Sharded, OverlapChangesNoBit) {
  on_ranks(2, device(), [](const Ranks& ranks) {
    std::vector<std::vector<uint32_t>> results;
    for (const bool overlap : {true, false}) {
      const Stack stack(device());
      Optimizer optimizer(stack.parameters, adamw(), {.clip = 1, .overlap = overlap, .sharding = {3, true}},
                          ranks);
      for (int step = 0; step < 3; ++step) {
        if (ranks->rank() == step) std::this_thread::sleep_for(std::chrono::milliseconds(3));
        optimizer.backward(stack.loss({1, 3, 2, 4 + ranks->rank(), 6}));
        optimizer.step(0.05);
      }
      results.push_back(state_bits(optimizer, stack.parameters));
    }
    EXPECT_TRUE(results[0] == results[1]);
  });
}

TEST_P(Sharded, RefusesWhatItCannotDo) {
  const Parameters parameters = {filled("w0", {4}, 1, device())};
  const Variable w = parameters[0].variable;
  EXPECT_TRUE(refuses([&] { Optimizer(parameters, sgd(), {.sharding = {4}}); }, {"no ZeRO stage 4"}));
  sum(w).backward();
  EXPECT_TRUE(refuses([&] { Optimizer(parameters, sgd(), {.sharding = {2}}); }, {"has a gradient already"}));
  w.zero_grad();
  {
    const Ranks alone = dist::Communicator::alone(device());
    Optimizer optimizer(parameters, sgd(), {.sharding = {3}}, alone);
    EXPECT_TRUE(refuses([&] { sum(w).backward(); }, {"in place of a plain backward()"}));
    optimizer.zero_grad();
    EXPECT_TRUE(refuses([&] { with_weights(parameters, *alone, [&] { optimizer.backward(sum(w)); }); },
                        {"inside with_weights()"}));
    const Variable stale = sum(w * w);
    optimizer.step(1);
    EXPECT_TRUE(refuses([&] { optimizer.backward(stale); }, {"written in place"}));
    optimizer.zero_grad();

    kernels::fill(w.value(), 2);
    EXPECT_TRUE(refuses([&] { optimizer.step(1); }, {"'w0' was written or replaced"}));
    EXPECT_TRUE(refuses([&] { optimizer.adopt_weights(); }, {"'w0' was written", "set_value()"}));
    w.set_value(Tensor::full({4}, 3, DType::fp32, device()));
    optimizer.adopt_weights();
    optimizer.backward(sum(w));
    optimizer.step(1);
  }
  EXPECT_EQ(w.value().to_vector(), std::vector<float>(4, 2));  // The weights outlive their optimizer.
}

/// The bytes that are held between steps, and the most beyond that in a step, for blocks of kBlock
/// parameters.
constexpr int64_t kBlock = 8192;
std::pair<int64_t, int64_t> measure_memory(const Ranks& ranks, Sharding sharding, int blocks) {
  const Device device = ranks->device();
  const int64_t before = memory_stats(device).live_bytes;
  Parameters parameters;
  for (int b = 0; b < blocks; ++b) parameters.push_back(filled(fmt::format("w{}", b), {kBlock}, 1, device));
  Optimizer optimizer(parameters, adamw(), {.sharding = sharding}, ranks);
  const Tensor ids = Tensor::zeros({1}, DType::int32, device);
  reset_peak_memory(device);
  for (const bool last : {false, true}) {
    Variable x = Tensor::zeros({1, 1}, DType::bf16, device);
    for (const auto& [name, variable] : parameters) x = x + embedding(reshape(variable, {kBlock, 1}), ids);
    optimizer.backward(x, 1.0, last);
  }
  optimizer.step(0.1).get();
  ranks->synchronize("measuring");
  const MemoryStats stats = memory_stats(device);
  const Footprint planned = footprint(optimizer.layout(), {}, {adamw()}, sharding, device);
  EXPECT_NEAR(double(stats.live_bytes - before), double(planned.device.total()), 2048);
  EXPECT_NEAR(double(stats.peak_bytes - stats.live_bytes), double(planned.buffers),
              0.25 * double(planned.buffers));
  return {stats.live_bytes - before, stats.peak_bytes - stats.live_bytes};
}

TEST_P(Sharded, TheAllocatorCountsTheBytesAndBuffersDoNotGrowWithDepth) {
  on_ranks(4, device(), [](const Ranks& ranks) {
    for (const Sharding sharding : {Sharding{2}, Sharding{3, device().is_cuda()}}) {
      SCOPED_TRACE(name_of(sharding));
      const int64_t buffers = measure_memory(ranks, sharding, 7).second;
      const auto [state, deeper_buffers] = measure_memory(ranks, sharding, 12);
      const double expected = sharding.offload ? 0 : sharding.zero == 2 ? 2 + 16 / 4.0 : 18 / 4.0;
      EXPECT_NEAR(double(state) / (12 * kBlock), expected, 0.02);
      EXPECT_LE(deeper_buffers, buffers + 256);
    }
  });
}

/// Notes the buckets' collectives as they are issued and waited for: "g2" gathers bucket 2, and "G2" waits.
class TurnNotes final : public dist::Communicator {
 public:
  TurnNotes() : Communicator(0, 1, Device::cpu()) {}
  void synchronize(std::string_view /*label*/) override {}
  std::string notes;

 private:
  dist::Work issue(Collective collective) override {
    if (collective.name.find("bucket") == std::string::npos) return {};
    const bool gather = collective.kind == Kind::all_gather;
    const char bucket = collective.name[collective.name.size() - 2];
    notes += fmt::format("{}{} ", gather ? 'g' : 'r', bucket);
    return dist::Work([=, this] { notes += fmt::format("{}{} ", gather ? 'G' : 'R', bucket); });
  }
};

TEST(ShardedOrder, GathersRunABlockAheadAndReductionsBesideTheNextBlock) {
  const auto ranks = std::make_shared<TurnNotes>();
  Parameters parameters;
  for (const char* name : {"w4", "w3", "w2", "w1", "w0"}) parameters.push_back(filled(name, {1}, 1, {}));
  Optimizer optimizer(parameters, sgd(), {.sharding = {3}}, ranks);
  Variable x = Tensor::full({1}, 1);
  for (const auto& [name, variable] : parameters) {
    x = x * variable;
    ranks->notes += name + " ";
  }
  EXPECT_EQ(std::exchange(ranks->notes, ""), "g4 g3 G4 w4 g2 G3 w3 g1 G2 w2 g0 G1 w1 G0 w0 ");
  optimizer.backward(x);
  EXPECT_EQ(ranks->notes, "r0 g2 r1 R0 g3 G2 r2 R1 g4 G3 r3 R2 G4 r4 R3 R4 ");
}

TEST(ShardedOrder, BlocksAreFoundByTheirNames) {
  EXPECT_EQ(dist::block_name("blocks.12.mlp.up.weight"), "blocks.12");
  EXPECT_EQ(dist::block_name("gpt2.h.3.experts.7.weight"), "gpt2.h.3");
  EXPECT_EQ(dist::block_name("body.layer_3.fc1.weight"), "body.layer_3");
  EXPECT_EQ(dist::block_name("final_norm.weight"), "");
}

TEST_P(Sharded, StateMovesBetweenStagesAndRanksBitForBit) {
  // Leg n loads what the one before saved and takes step n. A twin at stage 1 on one rank takes every step.
  const auto leg = [](int n, Sharding sharding, const Ranks& ranks) {
    const CapturedLog quiet;
    const auto make = [&](uint64_t seed, Sharding how, const Ranks& among) {
      const Parameters parameters = random_parameters({{7, 43}, {301}, {5, 3}}, device(), seed);
      const Options options = {
          .weight_decay = 0.1, .groups = {{.parameters = {parameters[0]}, .rule = muon()}}, .sharding = how};
      return std::pair(Optimizer(parameters, adamw(), options, among), parameters);
    };
    auto [optimizer, parameters] = make(n, sharding, ranks);
    auto [alone, twin] = make(1, {}, nullptr);
    if (n > 1) optimizer.load(testing::shared_dir() / std::to_string(n - 1));
    run_steps(optimizer, parameters, n, n, ranks->rank());
    optimizer.save(testing::shared_dir() / std::to_string(n));
    run_steps(alone, twin, 1, n);
    for (const auto& [name, variable] : parameters) {
      EXPECT_EQ(optimizer.precise_weight(name).to_vector(), alone.precise_weight(name).to_vector()) << name;
      for (const char* moment : name == "p0" ? std::vector{"momentum"} : std::vector{"m", "v"})
        EXPECT_EQ(optimizer.moment(name, moment).to_vector(), alone.moment(name, moment).to_vector()) << name;
    }
  };
  on_ranks(3, device(), [&](const Ranks& ranks) { leg(1, {3, true}, ranks); });
  on_ranks(2, device(), [&](const Ranks& ranks) { leg(2, {1}, ranks); });
  on_ranks(4, device(), [&](const Ranks& ranks) { leg(3, {2, true}, ranks); });
}

TEST(ShardedGraph, RepeatsOrdinaryStepsWithUnevenRanksOn_cuda) {
  on_ranks(2, Device::cuda(), [](const Ranks& ranks) {
    for (const Sharding sharding : {Sharding{2}, Sharding{3, true}}) {
      std::vector<std::vector<uint32_t>> results;
      for (const bool captured : {false, true}) {
        const Stack stack(ranks->device());
        Optimizer optimizer(stack.parameters, adamw(), {.clip = 1, .sharding = sharding}, ranks);
        const auto passes = [&] {
          for (int i = 0; i <= ranks->rank(); ++i)
            optimizer.backward(stack.loss({1, 2 + i, 6}), 1.0, i == ranks->rank());
        };
        std::optional<Graph> graph;
        for (int step = 1; step <= 3; ++step) {
          optimizer.begin_step(0.01 * step);
          const auto work = [&] {
            passes();
            optimizer.enqueue_step();
          };
          if (captured && step == 2) graph.emplace(ranks->device(), work);
          graph ? graph->launch() : work();
          optimizer.end_step();
          // What this gathers must not outlast the next launch.
          if (step == 2) stack.parameters[1].variable.value();
        }
        results.push_back(state_bits(optimizer, {stack.parameters[1], stack.parameters[0]}));
      }
      EXPECT_TRUE(results[0] == results[1]) << name_of(sharding);
    }
  });
}

}  // namespace
}  // namespace wg::optim::fixtures
