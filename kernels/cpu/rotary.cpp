#include <array>

#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/rotary.h>

namespace wg::kernels::cpu {

void rotary(const Tensor& y, const Rotary& args) {
  const int64_t length = y.size(1), heads = y.size(2), dim = y.size(3);
  const std::array gains = {widened(args.q_gain), widened(args.k_gain)};
  const auto* table = args.table.data<float>();
  const int64_t pairs = args.table.size(-1), table_rows = args.table.numel() / (2 * pairs);
  const Reader in(args.qkv);
  const Writer out(y);
  parallel_for(y.size(0) * length, grain_for(heads * dim), [&](int64_t begin, int64_t end) {
    const Scratch values(heads * dim);
    for (int64_t token = begin; token < end; ++token) {
      in.load(token * heads * dim, heads * dim, values);
      for (int64_t head = 0; head < args.heads + args.kv_heads; ++head) {
        float* x = values + head * dim;
        if (args.q_gain.defined()) {
          normalize_row(NormKind::rms, args.epsilon, x, x, dim);
          simd().multiply(x, x, gains[head < args.heads ? 0 : 1].data(), dim);
        }
        simd().rotate(x, x, table + token % table_rows * 2 * pairs, 1, pairs);
      }
      out.store(token * heads * dim, heads * dim, values);
    }
  });
}

void rotary_backward(const RotarySinks& grad, const Tensor& dy, const Rotary& args) {
  const int64_t length = dy.size(1), heads = dy.size(2), dim = dy.size(3), width = heads * dim;
  const std::array gains = {widened(args.q_gain), widened(args.k_gain)};
  const auto* table = args.table.data<float>();
  const int64_t pairs = args.table.size(-1), table_rows = args.table.numel() / (2 * pairs);
  const Reader in(args.qkv), upstream(dy);
  const Writer out(grad.dqkv);
  const auto sums =
      sum_over_rows(dy.size(0) * length, width, 2 * dim, [&](int64_t begin, int64_t end, float* sum) {
        const Simd& v = simd();
        const Scratch values(width), x(dim);
        for (int64_t token = begin; token < end; ++token) {
          upstream.load(token * width, width, values);
          for (int64_t head = 0; head < args.heads + args.kv_heads; ++head) {
            float* g = values + head * dim;
            v.rotate(g, g, table + token % table_rows * 2 * pairs, -1, pairs);
            if (!args.q_gain.defined()) continue;
            const int which = head < args.heads ? 0 : 1;
            const float* raw = in.view(token * width + head * dim, dim, x);
            const RowStats stats = normalize_row(NormKind::rms, args.epsilon, x, raw, dim);
            v.add_product(sum + which * dim, g, x, dim);
            v.multiply(g, g, gains[which].data(), dim);
            normalize_row_backward(NormKind::rms, stats.rstd, g, x, dim);
          }
          out.store(token * width, width, values);
        }
      });
  if (grad.dq_gain) Writer(grad.dq_gain).store(0, dim, sums.data());
  if (grad.dk_gain) Writer(grad.dk_gain).store(0, dim, sums.data() + dim);
}

}  // namespace wg::kernels::cpu
