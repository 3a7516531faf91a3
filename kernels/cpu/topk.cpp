#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/topk.h>

namespace wg::kernels::cpu {

void top_indices(const Tensor& indices, const Tensor& x, bool largest) {
  using namespace kernels::detail;
  const int64_t n = x.size(1), k = indices.size(1);
  const int32_t* integers = is_float(x.dtype()) ? nullptr : x.data<int32_t>();
  const Reader floats(integers == nullptr ? x : Tensor());
  auto* out = indices.mutable_data<int32_t>();
  parallel_for(x.size(0), grain_for(n), [&](int64_t begin, int64_t end) {
    alignas(64) float scratch[kRunLength];
    std::vector<RankKey> best;  // a heap, with the first to be displaced in front
    for (int64_t row = begin; row < end; ++row) {
      best.assign(k, kNoRankKey);
      for (int64_t first = 0; first < n; first += kRunLength) {
        const int64_t count = std::min(kRunLength, n - first), offset = row * n + first;
        const float* values = integers == nullptr ? floats.view(offset, count, scratch) : nullptr;
        for (int64_t i = 0; i < count; ++i) {
          const int32_t order = integers == nullptr ? float_order(values[i]) : integers[offset + i];
          const RankKey key = rank_key(order, first + i, largest);
          if (key < best.front()) continue;
          std::pop_heap(best.begin(), best.end(), std::greater());
          best.back() = key;
          std::push_heap(best.begin(), best.end(), std::greater());
        }
      }
      std::sort_heap(best.begin(), best.end(), std::greater());
      std::transform(best.begin(), best.end(), out + row * k, ranked_index);
    }
  });
}

}  // namespace wg::kernels::cpu
