// The manual's block that launches ranks. It starts its own program again, so it is one by itself.
#include <widegrad/dist/launch.h>

int main() {
  const int ranks = 2;
#include <widegrad/dist/launch.h>

  if (ranks > 1 && !wg::dist::launched()) return wg::dist::supervise(ranks, wg::dist::own_command());
  auto world = wg::dist::join();  // one rank, with no network, if nothing launched it
  wg::Tensor count = wg::Tensor::full({1}, 1, wg::DType::int64, world->device());
  world->all_reduce(count, "head count").wait();
  return count.item<int64_t>() == ranks ? 0 : 1;
}
