// Masks and indices stay on the device.
#include <widegrad/core/graph.h>
#include <widegrad/kernels/copy.h>

#include "tests/autograd/experts.h"
#include "tests/emu/control.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

TEST(Selection, DoesNotHideCudasMax) { EXPECT_EQ(max(1, 2) + max(0.5F, 0.25F), 2.5F); }

TEST(Selection, NeverMakesTheHostWaitAndCanBeCaptured) {
  const Device gpu = Device::cuda();
  const auto random = [&](const Shape& shape, uint64_t seed) {
    return random_tensor(shape, DType::bf16, gpu, seed);
  };
  const Variable x = Variable::parameter(random({40, 8}, 0));
  const Experts layer = {Variable::parameter(random({8, 4}, 1)), Variable::parameter(random({4, 8, 8}, 2)),
                         Variable::parameter(random({4, 8, 8}, 3))};
  const Variable leaves[] = {x, layer.router, layer.up, layer.down};
  for (const Variable& leaf : leaves) leaf.bind_grad(Tensor::empty(leaf.shape(), DType::fp32, gpu));
  const auto step = [&] {
    for (const Variable& leaf : leaves) leaf.zero_grad();
    const Experts::Output dense = layer.dense(x), dispatched = layer.dispatched(x, 16);
    const Variable rest = max(x) + sum(clamp(cumsum(log_sigmoid(x), 0), -3)) + sum(max(x, 0).values);
    (sum(dense.y * dispatched.y) + dispatched.balance + rest + cast(argmax(x), DType::fp32)).backward();
  };
  const auto gradients = [&] {
    std::vector<std::vector<float>> all;
    for (const Variable& leaf : leaves) all.push_back(leaf.grad().to_vector());
    return all;
  };
  step();  // plans the products
  emu::take_counters();
  step();
  const emu::Counters counted = emu::take_counters();
  EXPECT_EQ(counted.host_waits + counted.covered_waits, 0);

  // The graph routes whatever tokens it finds when it is launched.
  const auto recorded = gradients();
  const Graph graph(gpu, step);
  kernels::copy_into(x.value(), random(x.shape(), 4));
  graph.launch();
  const auto launched = gradients();
  step();
  EXPECT_EQ(launched, gradients());
  EXPECT_NE(launched, recorded);
}

}  // namespace
}  // namespace wg::testing
