#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/groups.h>

namespace wg::kernels::cpu {
namespace {

/// Calls body(token, first, second) in parallel, with two runs of n floats that are the thread's own.
template <class F>
void for_each_token(const Tensor& slots, int64_t n, const F& body) {
  parallel_for(slots.size(0), grain_for(slots.size(1) * n), [&](int64_t begin, int64_t end) {
    const Scratch first(n), second(n);
    for (int64_t token = begin; token < end; ++token) body(token, &first[0], &second[0]);
  });
}

}  // namespace

void spread(const Sink& rows, const Tensor& x, const Tensor& slots, const Tensor& gates) {
  const int64_t n = x.size(1), k = slots.size(1);
  const auto* const slot = slots.data<int32_t>();
  const std::vector<float> gate = widened(gates);
  const Reader in(x);
  const Writer out(rows);
  for_each_token(slots, n, [&](int64_t token, float* scratch, float* scaled) {
    const float* const values = in.view(token * n, n, scratch);
    for (int64_t choice = token * k; choice < (token + 1) * k; ++choice) {
      if (!gate.empty()) simd().shift_scale(scaled, values, 0, gate[choice], n);
      out.store(slot[choice] * n, n, gate.empty() ? values : scaled);
    }
  });
}

void collect(const Sink& x, const Tensor& rows, const Tensor& slots, const Tensor& gates) {
  const int64_t n = rows.size(1), k = slots.size(1);
  const auto* const slot = slots.data<int32_t>();
  const std::vector<float> gate = widened(gates);
  const Reader in(rows);
  const Writer out(x);
  for_each_token(slots, n, [&](int64_t token, float* scratch, float* sums) {
    std::fill_n(sums, n, 0.0F);
    for (int64_t choice = token * k; choice < (token + 1) * k; ++choice)
      simd().add_scaled(sums, in.view(slot[choice] * n, n, scratch), gate.empty() ? 1 : gate[choice], n);
    out.store(token * n, n, sums);
  });
}

void choice_dots(const Sink& gates, const Tensor& x, const Tensor& rows, const Tensor& slots) {
  const int64_t n = x.size(1), k = slots.size(1);
  const auto* const slot = slots.data<int32_t>();
  const Reader tokens(x), in(rows);
  std::vector<float> dots(slots.numel());
  for_each_token(slots, n, [&](int64_t token, float* first, float* second) {
    const float* const values = tokens.view(token * n, n, first);
    for (int64_t choice = token * k; choice < (token + 1) * k; ++choice)
      dots[choice] = simd().dot(values, in.view(slot[choice] * n, n, second), n);
  });
  Writer(gates).store(0, slots.numel(), dots.data());
}

}  // namespace wg::kernels::cpu
