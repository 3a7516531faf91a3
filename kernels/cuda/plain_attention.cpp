// The operands are copied to one matrix per sequence and KV head, with the queries of all the heads that
// share it stacked as rows. Grouped queries then need nothing special.
#include <algorithm>

#include <widegrad/core/allocator.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cuda/attention_mask.h>
#include <widegrad/kernels/cuda/plain_attention.h>
#include <widegrad/kernels/cuda/product.h>
#include <widegrad/kernels/softmax.h>

namespace wg::kernels::cuda {
namespace {

/// Whole matrices, or some rows of one.
struct ScoreChunk {
  int64_t first_matrix, end_matrix, first_row, end_row;

  Tensor matrices_of(const Tensor& x) const { return x.slice(0, first_matrix, end_matrix); }
  Tensor rows_of(const Tensor& x) const { return matrices_of(x).slice(1, first_row, end_row); }
};

Tensor score_rows(const Tensor& scores) { return scores.view({-1, scores.size(2)}); }

class StackedAttention {
 public:
  StackedAttention(const AttentionInputs& in, DType dtype)
      : mask_(in.mask),
        scale_(in.scale),
        dtype_(dtype),
        matrices_(in.k.size(0) * in.k.size(2)),
        kv_heads_(in.k.size(2)),
        queries_(in.q.size(1)),
        keys_(in.k.size(1)) {
    // Zero keys pad the scores' rows to 16 bytes. During generation more of them let many lengths share a
    // plan.
    const int64_t padded_keys = round_up(keys_, queries_ < keys_ ? 64 : 8);
    q = stack(in.q, queries_);
    k = stack(in.k, padded_keys);
    v = stack(in.v, padded_keys);
  }

  /// [batch, T, heads, dim] as [matrices, rows, dim], with each head's T padded to `length` with zeros.
  Tensor stack(const Tensor& x, int64_t length) const {
    const Shape shape = {x.size(0), x.size(2), length, x.size(3)};
    const Tensor stacked = length > x.size(1) ? Tensor::zeros(shape, dtype_, x.device())
                                              : Tensor::empty(shape, dtype_, x.device());
    copy(stacked.slice(2, 0, x.size(1)), x.transpose(1, 2));
    return stacked.view({matrices_, -1, x.size(3)});
  }

  static void unstack(const Sink& out, const Tensor& stacked) {
    const Tensor& to = out.tensor;
    copy(out, stacked.view({to.size(0), to.size(2), -1, to.size(3)}).slice(2, 0, to.size(1)).transpose(1, 2));
  }

  std::vector<ScoreChunk> chunks(int64_t max_scores) const {
    const int64_t rows = q.size(1), rows_at_once = std::max<int64_t>(1, max_scores / k.size(1));
    const int64_t matrices_at_once = std::max<int64_t>(1, rows_at_once / rows);
    std::vector<ScoreChunk> all;
    for (int64_t matrix = 0; matrix < matrices_; matrix += matrices_at_once) {
      for (int64_t row = 0; row < rows; row += rows_at_once) {
        all.push_back({matrix, std::min(matrix + matrices_at_once, matrices_), row,
                       std::min(row + rows_at_once, rows)});
      }
    }
    return all;
  }

  /// scale * left @ right' for a chunk, in fp32.
  static Tensor scores(const ScoreChunk& chunk, const Tensor& left, const Tensor& right, float scale) {
    const Tensor rows = chunk.rows_of(left);
    Tensor product = Tensor::empty(rows.shape().with(2, right.size(1)), DType::fp32, left.device());
    multiply({{product, rows, chunk.matrices_of(right).t()}, scale});
    return product;
  }

  Tensor probabilities(const ScoreChunk& chunk, const Tensor& log_sums) const {
    const Tensor logits = scores(chunk, q, k, scale_);
    Tensor p = Tensor::empty(logits.shape(), dtype_, logits.device());
    masked_softmax(p, log_sums, logits, mask_,
                   {kv_heads_, queries_, keys_, chunk.first_matrix, chunk.first_row});
    return p;
  }

  Tensor q, k, v;

 private:
  AttentionMask mask_;
  float scale_;
  DType dtype_;
  int64_t matrices_, kv_heads_, queries_, keys_;
};

}  // namespace

void plain_attention(const AttentionInputs& in, const AttentionResult& result, int64_t max_scores) {
  const StackedAttention stacked(in, in.q.dtype());
  const Tensor out = Tensor::empty(stacked.q.shape().with(2, in.v.size(3)), in.q.dtype(), in.q.device());
  const Tensor log_sums = result.stats.view(out.shape().without(2));
  for (const ScoreChunk& chunk : stacked.chunks(max_scores)) {
    gemm({chunk.rows_of(out), stacked.probabilities(chunk, chunk.rows_of(log_sums)),
          chunk.matrices_of(stacked.v)});
  }
  StackedAttention::unstack(result.out, out);
}

void plain_attention_backward(const AttentionSinks& grad, const Tensor& dout, const AttentionInputs& in,
                              int64_t max_scores) {
  const StackedAttention stacked(in, gradient_dtype(grad, in));
  const Tensor upstream = stacked.stack(dout, dout.size(1));
  const auto wide_like = [](const Tensor& x) { return Tensor::empty(x.shape(), DType::fp32, x.device()); };
  const Tensor dq = wide_like(stacked.q), dk = wide_like(stacked.k), dv = wide_like(stacked.v);
  for (const ScoreChunk& chunk : stacked.chunks(max_scores)) {
    const Tensor p = stacked.probabilities(chunk, {}), dscores = Tensor::empty_like(p);
    softmax_backward(score_rows(dscores), score_rows(StackedAttention::scores(chunk, upstream, stacked.v, 1)),
                     score_rows(p));
    const bool add = chunk.first_row > 0;
    gemm({{chunk.matrices_of(dv), add}, p.t(), chunk.rows_of(upstream)});
    multiply({{{chunk.matrices_of(dk), add}, dscores.t(), chunk.rows_of(stacked.q)}, in.scale});
    multiply({{chunk.rows_of(dq), dscores, chunk.matrices_of(stacked.k)}, in.scale});
  }
  StackedAttention::unstack(grad.dq, dq);
  StackedAttention::unstack(grad.dk, dk);
  StackedAttention::unstack(grad.dv, dv);
}

}  // namespace wg::kernels::cuda
