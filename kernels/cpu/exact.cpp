#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/exact.h>

namespace wg::kernels::cpu {

void exact(const Tensor& out, Exact op, const std::array<ExactInput, 3>& inputs) {
  using kernels::detail::ExactRule;
  const auto source = [&](int i) {
    return ExactRule::source(inputs[i], [](const Tensor& x) { return x.bytes(); });
  };
  const ExactRule rule = {out.mutable_bytes(), out.dtype(), op, source(0), source(1), source(2)};
  parallel_for(out.numel(), grain_for(1), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) rule.write(i);
  });
}

}  // namespace wg::kernels::cpu
