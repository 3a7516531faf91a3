#include <widegrad/optim/after_step.h>
#include <widegrad/optim/sharding.h>

namespace wg::optim {
namespace {

/// In one collective.
void add_up_over_ranks(const std::vector<nn::NamedBuffer>& sums, dist::Communicator& communicator) {
  std::vector<int64_t> edges = {0};
  for (const nn::NamedBuffer& sum : sums) edges.push_back(edges.back() + sum.value.numel());
  const Tensor all = Tensor::empty({edges.back()}, DType::fp32, communicator.device());
  for (size_t i = 0; i < sums.size(); ++i) all.slice(0, edges[i], edges[i + 1]).copy_from(sums[i].value);
  communicator.all_reduce(all, "the modules' step sums").wait();
  for (size_t i = 0; i < sums.size(); ++i) sums[i].value.copy_from(all.slice(0, edges[i], edges[i + 1]));
}

}  // namespace

std::map<std::string, Tensor> after_step(nn::Module& model, dist::Communicator& communicator) {
  const std::vector<nn::NamedBuffer> sums = model.buffers(nn::BufferKind::step_sum);
  if (!sums.empty() && communicator.size() > 1) add_up_over_ranks(sums, communicator);
  // Lending sharded weights makes the ranks wait for each other, which a model with no state is spared.
  if (sums.empty() && model.buffers().empty()) return nn::detail::call_after_step(model);
  std::map<std::string, Tensor> logged;
  with_weights(model.parameters(), communicator, [&] { logged = nn::detail::call_after_step(model); });
  return logged;
}

}  // namespace wg::optim
