// A warp takes one token, and its lanes take turns with the packs of a row.
#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/groups.h>

namespace wg::kernels::cuda {
namespace {

struct TokenChoices {
  TokenChoices(const Tensor& all_slots, const Tensor& all_gates, int64_t width)
      : slots(input<int32_t>(all_slots)),
        gates(all_gates),
        tokens(all_slots.size(0)),
        k(all_slots.size(1)),
        n(width) {}

  Grid grid(Device device) const { return linear_grid(device, tokens * kWarp); }
  __device__ static int64_t token() { return thread_index() / kWarp; }
  __device__ static int64_t first_column() { return threadIdx.x % kWarp * kPack; }
  __device__ float gate(int64_t choice) const { return gates ? gates.at(choice) : 1; }

  const int32_t* slots;
  Reader gates;
  int64_t tokens, k, n;
};

__global__ void __launch_bounds__(kThreads) spread_kernel(Writer rows, Reader x, TokenChoices all) {
  const int64_t token = TokenChoices::token(), n = all.n;
  if (token >= all.tokens) return;
#pragma unroll 1
  for (int64_t column = TokenChoices::first_column(); column < n; column += kWarp * kPack) {
    const Pack values = x.load(token * n + column, n - column);
#pragma unroll 1
    for (int64_t choice = token * all.k; choice < (token + 1) * all.k; ++choice) {
      const float gate = all.gate(choice);
      rows.store(all.slots[choice] * n + column, n - column,
                 make_pack([&](int i) { return gate * values[i]; }));
    }
  }
}

__global__ void __launch_bounds__(kThreads) collect_kernel(Writer x, Reader rows, TokenChoices all) {
  const int64_t token = TokenChoices::token(), n = all.n;
  if (token >= all.tokens) return;
#pragma unroll 1
  for (int64_t column = TokenChoices::first_column(); column < n; column += kWarp * kPack) {
    Pack sums = {};
#pragma unroll 1
    for (int64_t choice = token * all.k; choice < (token + 1) * all.k; ++choice) {
      const float gate = all.gate(choice);
      const Pack values = rows.load(all.slots[choice] * n + column, n - column);
      sums = make_pack([&](int i) { return sums[i] + gate * values[i]; });
    }
    x.store(token * n + column, n - column, sums);
  }
}

__global__ void __launch_bounds__(kThreads)
    choice_dots_kernel(Writer dots, Reader x, Reader rows, TokenChoices all) {
  const int64_t token = TokenChoices::token(), n = all.n;
  if (token >= all.tokens) return;
#pragma unroll 1
  for (int64_t choice = token * all.k; choice < (token + 1) * all.k; ++choice) {
    float sum = 0;
#pragma unroll 1
    for (int64_t column = TokenChoices::first_column(); column < n; column += kWarp * kPack) {
      const RawPack raw_x = x.fetch(token * n + column, n - column);
      const RawPack raw_row = rows.fetch(all.slots[choice] * n + column, n - column);
      const Pack left = x.widen(raw_x), right = rows.widen(raw_row);
      sum += total_of(make_pack([&](int i) { return left[i] * right[i]; }));
    }
    sum = warp_reduce(sum, Add{});
    if (TokenChoices::first_column() == 0) dots.put(choice, sum);
  }
}

}  // namespace

void spread(const Sink& rows, const Tensor& x, const Tensor& slots, const Tensor& gates) {
  const TokenChoices all(slots, gates, x.size(1));
  launch("spread", spread_kernel, all.grid(x.device()), Writer(rows), Reader(x), all);
}

void collect(const Sink& x, const Tensor& rows, const Tensor& slots, const Tensor& gates) {
  const TokenChoices all(slots, gates, rows.size(1));
  launch("collect", collect_kernel, all.grid(rows.device()), Writer(x), Reader(rows), all);
}

void choice_dots(const Sink& gates, const Tensor& x, const Tensor& rows, const Tensor& slots) {
  const TokenChoices all(slots, {}, x.size(1));
  launch("choice_dots", choice_dots_kernel, all.grid(x.device()), Writer(gates), Reader(x), Reader(rows),
         all);
}

}  // namespace wg::kernels::cuda
