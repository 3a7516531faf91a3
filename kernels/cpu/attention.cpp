// A block of queries at a time, against just the keys that it can see. Scratch memory is linear in T.
#include <array>
#include <cmath>

#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cpu/product.h>
#include <widegrad/kernels/cpu/rows.h>

namespace wg::kernels::cpu {
namespace {

constexpr int64_t kQueryBlock = 48;

/// An odd number of cache lines, which spreads a column of scores over the cache's sets.
int64_t score_stride(int64_t keys) { return round_up(keys, 32) + 16; }

VisibleKeys visible_keys(const AttentionInputs& in) {
  const auto data = [](const Tensor& x) { return x.defined() ? x.data<int32_t>() : nullptr; };
  return {in.mask.causal, in.mask.window, in.k.size(1), data(in.mask.documents.begins()),
          data(in.mask.documents.ends())};
}

/// The scores that a block of queries needs: those of `span` keys from `first_key`, which starts a panel.
class ScoreBlock {
 public:
  ScoreBlock(const VisibleKeys& visible, int64_t sequence, int64_t position, int64_t rows)
      : first_key(visible(sequence, position).begin / simd().panel_width * simd().panel_width),
        span(visible(sequence, position + rows - 1).end - first_key),
        width(round_up(span, 16)),
        visible_(visible),
        sequence_(sequence),
        position_(position) {}

  /// Writes `value` wherever query `row` sees no key.
  void hide(float* scores, int64_t row, float value) const {
    const KeyRange seen = visible_(sequence_, position_ + row);
    std::fill(scores, scores + (seen.begin - first_key), value);
    std::fill(scores + (seen.end - first_key), scores + width, value);
  }

  const int64_t first_key, span;
  const int64_t width;  ///< The span in whole vectors.

 private:
  const VisibleKeys& visible_;
  int64_t sequence_, position_;
};

/// One head of one sequence of x [batch, T, heads, head_dim], as a [T, head_dim] matrix.
Matrix head_matrix(const Tensor& x, int64_t sequence, int64_t head) {
  const int64_t offset = sequence * x.stride(0) + head * x.stride(2);
  return {x.bytes() + offset * size_of(x.dtype()), x.dtype(), x.stride(1), 1};
}

/// Writes rows of one head into a sink [batch, T, heads, head_dim].
class HeadWriter {
 public:
  explicit HeadWriter(const Sink& out)
      : writer_(out), strides_(out.tensor.strides()), dim_(out.tensor.size(3)) {}

  void store(int64_t sequence, int64_t head, int64_t first, int64_t rows, const float* values) const {
    const int64_t step = strides_[1], at = sequence * strides_[0] + first * step + head * strides_[2];
    for (int64_t i = 0; i < rows; ++i) writer_.store(at + i * step, dim_, values + i * dim_);
  }

 private:
  Writer writer_;
  Strides strides_;
  int64_t dim_;
};

/// One thread's backward pass. A KV head's gradients sum over its whole group of query heads, so one thread
/// takes them all.
void backward_heads(const AttentionInputs& in, const Tensor& dout, const float* stats,
                    const std::array<HeadWriter, 3>& out, int64_t begin, int64_t end) {
  const int64_t length = in.q.size(1), heads = in.q.size(2), dim = in.q.size(3), kv_heads = in.k.size(2);
  const int64_t group = heads / kv_heads, most_rows = std::min(kQueryBlock, length),
                stride = score_stride(length);
  const int64_t value_dim = in.v.size(3);
  const auto& [dq_out, dk_out, dv_out] = out;
  const VisibleKeys visible = visible_keys(in);
  const Simd& v = simd();
  const Scratch scores(most_rows * stride), dscores(most_rows * stride);
  const Scratch dq(most_rows * dim), dk(length * dim), dv(length * value_dim);
  RightOperand k(most_rows, dim, length, DType::fp32, in.k.dtype());
  RightOperand k_turned(most_rows, length, dim, in.q.dtype(), in.k.dtype());
  RightOperand v_turned(most_rows, length, value_dim, dout.dtype(), in.v.dtype());
  for (int64_t task = begin; task < end; ++task) {
    const int64_t sequence = task / kv_heads, kv_head = task % kv_heads;
    k.set(head_matrix(in.k, sequence, kv_head));
    k_turned.set(head_matrix(in.k, sequence, kv_head).t());
    v_turned.set(head_matrix(in.v, sequence, kv_head).t());
    std::fill_n(&dk[0], length * dim, 0.0F);
    std::fill_n(&dv[0], length * value_dim, 0.0F);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (int64_t first = 0; first < length; first += most_rows) {
        const int64_t rows = std::min(most_rows, length - first);
        const ScoreBlock block(visible, sequence, first, rows);
        const int64_t key = block.first_key, span = block.span, width = block.width;
        const Matrix q = head_matrix(in.q, sequence, head).from(first, 0);
        const Matrix upstream = head_matrix(dout, sequence, head).from(first, 0);
        k_turned.multiply(scores, stride, q, rows, span, dim, 0, key);
        v_turned.multiply(dscores, stride, upstream, rows, span, value_dim, 0, key);
        for (int64_t i = 0; i < rows; ++i) {
          float *p = scores + i * stride, *ds = dscores + i * stride;
          v.shift_scale(p, p, 0, in.scale, width);
          block.hide(p, i, -INFINITY);
          block.hide(ds, i, 0);
          v.exp(p, p, stats[(sequence * heads + head) * length + first + i], width);
          // This dot product equals dout . out, without the rounding that `out` has been through.
          v.shift_scale(ds, ds, v.dot(p, ds, width), in.scale, width);
          v.multiply(ds, ds, p, width);
        }
        multiply({dv + key * value_dim, value_dim, true, row_major(scores, stride).t(), upstream, span,
                  value_dim, rows});
        multiply({dk + key * dim, dim, true, row_major(dscores, stride).t(), q, span, dim, rows});
        k.multiply(dq, dim, row_major(dscores, stride), rows, dim, span, key, 0);
        dq_out.store(sequence, head, first, rows, dq);
      }
    }
    dk_out.store(sequence, kv_head, 0, length, dk);
    dv_out.store(sequence, kv_head, 0, length, dv);
  }
}

}  // namespace

void attention(const AttentionInputs& in, const AttentionResult& result) {
  const int64_t queries = in.q.size(1), heads = in.q.size(2), dim = in.q.size(3), keys = in.k.size(1);
  const int64_t group = heads / in.k.size(2), most_rows = std::min(kQueryBlock, queries),
                stride = score_stride(keys);
  const int64_t value_dim = in.v.size(3);
  const VisibleKeys visible = visible_keys(in);
  const HeadWriter out(result.out);
  auto* const stats = result.stats.mutable_data<float>();
  parallel_for(in.q.size(0) * heads, grain_for(queries * keys * dim / 8), [&](int64_t begin, int64_t end) {
    const Simd& v = simd();
    const Scratch scores(most_rows * stride), mixed(most_rows * value_dim), totals(most_rows);
    RightOperand k(most_rows, keys, dim, in.q.dtype(), in.k.dtype());
    RightOperand values(most_rows, value_dim, keys, DType::fp32, in.v.dtype());
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sequence = task / heads, head = task % heads;
      const Matrix q = head_matrix(in.q, sequence, head);
      if (task == begin || head % group == 0) {
        k.set(head_matrix(in.k, sequence, head / group).t());
        values.set(head_matrix(in.v, sequence, head / group));
      }
      for (int64_t first = 0; first < queries; first += most_rows) {
        const int64_t rows = std::min(most_rows, queries - first);
        const ScoreBlock block(visible, sequence, keys - queries + first, rows);
        k.multiply(scores, stride, q.from(first, 0), rows, block.span, dim, 0, block.first_key);
        for (int64_t i = 0; i < rows; ++i) {
          float* p = scores + i * stride;
          v.shift_scale(p, p, 0, in.scale, block.width);
          block.hide(p, i, -INFINITY);
          const float most = v.max(p, block.width);
          totals[i] = static_cast<float>(v.exp(p, p, most, block.width));
          stats[task * queries + first + i] = most + std::log(totals[i]);
        }
        values.multiply(mixed, value_dim, row_major(scores, stride), rows, value_dim, block.span,
                        block.first_key, 0);
        for (int64_t i = 0; i < rows; ++i)
          v.shift_scale(mixed + i * value_dim, mixed + i * value_dim, 0, 1 / totals[i], value_dim);
        out.store(sequence, head, first, rows, mixed);
      }
    }
  });
}

void attention_backward(const AttentionSinks& grad, const Tensor& dout, const AttentionInputs& in,
                        const AttentionResult& result) {
  // Threads write whole heads, and must not add to the same memory. Other sinks go through fp32 buffers.
  const std::array<Sink, 3> sinks = {grad.dq, grad.dk, grad.dv};
  std::array<Sink, 3> direct = sinks;
  for (size_t i = 0; i < sinks.size(); ++i) {
    const Tensor& to = sinks[i].tensor;
    const auto shares = [&](const Sink& other) { return may_overlap(to, other.tensor); };
    if (to.stride(3) != 1 || (sinks[i].accumulate && std::any_of(sinks.begin(), sinks.begin() + i, shares))) {
      direct[i] = Tensor::empty(to.shape());
    }
  }
  const std::array out = {HeadWriter(direct[0]), HeadWriter(direct[1]), HeadWriter(direct[2])};
  const int64_t length = in.q.size(1);
  parallel_for(in.k.size(0) * in.k.size(2), grain_for(length * length * in.q.size(3) / 4),
               [&](int64_t begin, int64_t end) {
                 backward_heads(in, dout, result.stats.data<float>(), out, begin, end);
               });
  for (size_t i = 0; i < sinks.size(); ++i) {
    if (direct[i].tensor.bytes() != sinks[i].tensor.bytes()) copy(sinks[i], direct[i].tensor);
  }
}

}  // namespace wg::kernels::cpu
