#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/exact.h>

namespace wg::kernels::cuda {
namespace {

using kernels::detail::ExactRule;

__global__ void __launch_bounds__(kThreads) exact_kernel(ExactRule rule, int64_t n) {
  if (thread_index() < n) rule.write(thread_index());
}

}  // namespace

void exact(const Tensor& out, Exact op, const std::array<ExactInput, 3>& inputs) {
  const auto source = [&](int i) {
    return ExactRule::source(inputs[i], [](const Tensor& x) { return input_bytes(x, x.numel()); });
  };
  const int64_t n = out.numel();
  const ExactRule rule = {output_bytes(out, n), out.dtype(), op, source(0), source(1), source(2)};
  launch("exact", exact_kernel, linear_grid(out.device(), n), rule, n);
}

}  // namespace wg::kernels::cuda
