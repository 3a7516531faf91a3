// The fused head's loss is a deferred value: arithmetic on it costs no product, and it is never stale.
#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/graph.h>
#include <widegrad/core/profile.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/optim/optimizer.h>
#include <widegrad/optim/sgd.h>

#include "tests/support/testing.h"

namespace wg {
namespace {

using testing::random_tensor;
using testing::refuses;
using testing::relative_error;

/// A head small enough for one chunk, with a multiple of 8 classes, so that each of its products is one call.
struct SmallHead {
  SmallHead(Device device, uint64_t seed)
      : x(Variable::parameter(random_tensor({6, 8}, DType::fp32, device, seed))),
        w(Variable::parameter(random_tensor({16, 8}, DType::fp32, device, seed + 1))),
        targets(Tensor::from_vector<int32_t>({3, 15, kIgnoreTarget, 0, 7, 7}).to(device)) {}

  Variable fused() const { return linear_cross_entropy(x, w, targets); }
  Variable plain() const { return cross_entropy(linear(x, w), targets); }
  Variable aux() const { return mean(x * x); }

  Variable x, w;
  Tensor targets;
};

int64_t products_in(const std::function<void()>& work) {
  profile::take();
  {
    profile::set_enabled(true);
    const detail::ScopeExit off([] { profile::set_enabled(false); });
    work();
  }
  int64_t calls = 0;
  for (const profile::Entry& entry : profile::take()) calls += entry.name == "gemm" ? entry.calls : 0;
  return calls;
}

WG_DEVICE_SUITE(DeferredLoss);

TEST_P(DeferredLoss, LinearArithmeticCostsNoProductAndOtherOpsCostOne) {
  using V = const Variable&;
  const Tensor half = Tensor::full({1}, 0.5, DType::bf16, device());
  const std::pair<int, std::function<Variable(V, V)>> cases[] = {
      {3, [](V loss, V /*aux*/) { return loss; }},
      {3, [](V loss, V aux) { return loss + 0.01F * aux; }},
      {3, [](V loss, V aux) { return aux - loss; }},
      {3, [](V loss, V aux) { return (2 - loss * 3 + loss) / 7 - (-aux + 1); }},
      {3, [&](V loss, V /*aux*/) { return half * loss + loss * half - loss / half; }},
      {3,
       [](V loss, V aux) {
         Variable total = loss;
         total += aux;
         total /= 2;
         return total;
       }},
      {4, [](V loss, V aux) { return loss * aux; }},
      {4, [](V loss, V aux) { return (loss + 1) / aux; }},
      {4, [](V loss, V /*aux*/) { return loss * loss; }},
      {4, [&](V loss, V /*aux*/) { return 2 / loss + half / loss; }},
      {4, [](V loss, V aux) { return sqrt(loss + aux) + pow(loss, 2); }},
      {4, [](V loss, V aux) { return sum(expand(aux, {3}) + loss); }},
      {4, [](V loss, V aux) { return loss + aux * loss.item(); }},
  };
  for (const auto& each : cases) {
    SCOPED_TRACE(&each - cases);
    const SmallHead head(device(), 1), twin(device(), 1);
    const Variable expected = each.second(twin.plain(), twin.aux());
    expected.backward();
    EXPECT_EQ(products_in([&] {
                const Variable loss = head.fused(), total = each.second(loss, head.aux());
                total.backward();
                EXPECT_EQ(total.shape(), expected.shape());
                EXPECT_LT(relative_error(total.value(), expected.value()), 1e-6);
                EXPECT_GT(loss.item(), 0);
              }),
              each.first);
    EXPECT_LT(relative_error(head.x.grad(), twin.x.grad()), 1e-5);
    EXPECT_LT(relative_error(head.w.grad(), twin.w.grad()), 1e-5);
  }
}

TEST_P(DeferredLoss, TwoHeadsPayOnlyForThoseReadEarly) {
  const SmallHead first(device(), 1), second(device(), 3);
  const float one = first.plain().item(), two = second.plain().item();
  for (const int read_early : {0, 1, 2}) {
    EXPECT_EQ(products_in([&] {
                const Variable a = first.fused(), b = second.fused(), both = (a + b) / 2;
                if (read_early > 0) {
                  EXPECT_FLOAT_EQ((read_early == 1 ? a : both).item(),
                                  read_early == 1 ? one : (one + two) / 2);
                }
                both.backward();
                EXPECT_FLOAT_EQ(both.item(), (one + two) / 2);
                EXPECT_FLOAT_EQ(a.item(), one);
                EXPECT_FLOAT_EQ(b.item(), two);
              }),
              6 + read_early);
  }
}

TEST_P(DeferredLoss, OptionsCostNoProductAndLossesPerTokenCostOne) {
  const SmallHead head(device(), 1);
  const auto cost = [&](Reduction reduction) {
    return products_in([&] {
      const Variable loss = linear_cross_entropy(head.x, head.w, head.targets, reduction, {30, 1e-4F});
      loss.backward(Tensor::full(loss.shape(), 1, DType::fp32, device()));
      loss.value();
    });
  };
  EXPECT_EQ(cost(Reduction::sum), 3);
  EXPECT_EQ(cost(Reduction::mean), 3);
  EXPECT_EQ(cost(Reduction::none), 4);
}

TEST_P(DeferredLoss, KeepsItsValueThroughALossScaleAndAStep) {
  const SmallHead head(device(), 1);
  optim::Optimizer optimizer(
      {{"x", head.x}, {"w", head.w}}, optim::sgd(),
      {.recipe = optim::parse_recipe("params=fp16,loss-scaling=dynamic"), .initial_loss_scale = 256});
  const float expected = head.plain().item(), aux = head.aux().item();
  const Variable loss = head.fused(), total = loss + head.aux(), logged = loss / 4;
  EXPECT_EQ(products_in([&] { optimizer.backward(total, 0.5, true); }), 3);
  EXPECT_FALSE(optimizer.step(0.5).get().skipped);
  EXPECT_LT(head.plain().item(), expected);
  EXPECT_FLOAT_EQ(loss.item(), expected);
  EXPECT_FLOAT_EQ(total.item(), expected + aux);
  EXPECT_FLOAT_EQ(logged.item(), expected / 4);
}

TEST_P(DeferredLoss, UsesItsOperandsAsTheyWereOrIsRefused) {
  const SmallHead head(device(), 1), other(device(), 3);
  const Tensor constant = Tensor::full({}, 2, DType::fp32, device());
  const Variable loss = head.fused(), shifted = loss + constant, both = loss + other.fused();
  kernels::fill(constant, 100);
  EXPECT_FLOAT_EQ(shifted.item(), head.plain().item() + 2);
  kernels::fill(loss.value(), 0);
  EXPECT_TRUE(refuses([&] { both.item(); }, {"arithmetic", "changed before the result was read"}));

  const float before = head.plain().item();
  const Variable doubled = head.fused() * 2, read = (head.fused() + head.fused()) / 2, bare = head.fused();
  read.value();
  kernels::fill(head.w.value(), 1);
  EXPECT_FLOAT_EQ(read.item(), before);
  EXPECT_TRUE(
      refuses([&] { doubled.item(); }, {"linear_cross_entropy", "changed before the result was read"}));
  EXPECT_TRUE(refuses([&] { bare * 2; }, {"linear_cross_entropy", "changed before the result was read"}));
  EXPECT_TRUE(refuses([&] { doubled.backward(); }, {"linear_cross_entropy", "written in place"}));
}

TEST_P(DeferredLoss, RefusesABadOperandAtOnce) {
  const SmallHead head(device(), 1);
  EXPECT_TRUE(refuses([&] { head.fused() + Variable(); }, {"add", "undefined"}));
  EXPECT_TRUE(refuses([&] { head.fused() * Tensor::zeros({}, DType::int32, device()); }, {"int32"}));
}

TEST_P(DeferredLoss, HoldsNoActivationsAfterTheBackwardPass) {
  const SmallHead head(device(), 1);
  const auto pass = [&] {
    const Variable hidden = tanh(expand(head.x, {64, 6, 8}));
    const Variable loss = linear_cross_entropy(hidden, head.w, head.targets.expand({64, 6}));
    const Variable total = loss + slice(reshape(hidden, {-1}), 0, 0, 1);
    total.backward();
    return std::pair(loss, total);
  };
  pass();
  const int64_t before = memory_stats(device()).live_bytes;
  const auto kept = pass();
  EXPECT_LT(memory_stats(device()).live_bytes - before, 64 * head.x.value().nbytes() / 4);
}

TEST_P(DeferredLoss, IsCheckedForAnomaliesAndCanBeRecomputed) {
  const SmallHead head(device(), 1);
  const float expected = head.plain().item() + head.aux().item();
  const Variable again = recompute([=] { return head.fused() + head.aux(); });
  again.backward();
  EXPECT_FLOAT_EQ(again.item(), expected);

  const Variable earlier = head.fused();
  const DetectAnomalies on;
  EXPECT_FLOAT_EQ((head.fused() + head.aux()).item(), expected);
  EXPECT_THROW(earlier * INFINITY, Error);
}

TEST(DeferredSum, MayBeVeryLong) {
  const SmallHead head({}, 1);
  Variable total = head.fused() * 0;
  for (int i = 0; i < 50000; ++i) total += 1;
  EXPECT_EQ(total.item(), 50000);
}

TEST_P(DeferredLoss, FollowsEveryLaunchOfAGraph) {
  if (device().is_cpu()) GTEST_SKIP() << "needs a GPU";
  const SmallHead head(device(), 1);
  const Tensor input = kernels::clone(head.x.value());
  for (const bool backward : {true, false}) {
    Variable loss, total;
    const auto step = [&] {
      const Variable hidden = head.x * input;
      loss = linear_cross_entropy(hidden, head.w, head.targets);
      total = (loss + sum(hidden)) / 2;
      if (backward) total.backward();
    };
    step();
    total.item();
    const Graph graph(device(), step);
    // With the backward pass in the graph, so are the writes, and a tensor that is taken now follows them.
    const Variable read = backward ? total.detach() : total;
    for (const uint64_t seed : {5, 6}) {
      input.copy_from(random_tensor(input.shape(), DType::fp32, device(), seed));
      graph.launch();
      const Variable hidden = head.x * input, expected = cross_entropy(linear(hidden, head.w), head.targets);
      EXPECT_FLOAT_EQ(read.item(), (expected.item() + sum(hidden).item()) / 2);
      EXPECT_FLOAT_EQ(loss.item(), expected.item());
    }
  }
}

}  // namespace
}  // namespace wg
