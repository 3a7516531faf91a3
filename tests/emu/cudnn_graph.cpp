// The emulated twin of kernels/cudnn/graph.cpp: the same Problem, computed by plain loops. It rounds where
// cuDNN rounds, refuses what cuDNN refuses, and aborts on the layouts that cuDNN accepts and then gets wrong.
// tests/cudnn holds what the real file tells cuDNN to the same Problem.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include <cudnn_graph.h>

#include <widegrad/core/half.h>
#include <widegrad/kernels/attention_mask.h>
#include <widegrad/kernels/cudnn/graph.h>

#include "tests/emu/faults.h"
#include "tests/emu/work.h"

namespace wg::kernels::cudnn {
namespace {

void declare_integers(const void* data, int64_t bytes) {
  if (reinterpret_cast<uintptr_t>(data) % 16 != 0)
    emu::violation("cuDNN: a table is not aligned to 16 bytes");
  emu::note_operand(data, bytes, bytes);
}

/// One [batch, length, heads, dim] tensor.
struct HeadTensor {
  const Problem& p;
  const void* data;
  int64_t heads, dim;
  HeadStrides strides;
  const void* offsets;  // when ragged

  void declare(const char* name, bool written) const {
    if ((reinterpret_cast<uintptr_t>(data) | 2 * (strides.batch | strides.token | strides.head)) % 16 != 0) {
      emu::violation("cuDNN: the pointer and strides of %s are not all multiples of 16 bytes", name);
    }
    const int64_t span = 2 * ((p.batch - 1) * strides.batch + (p.length - 1) * strides.token +
                              (heads - 1) * strides.head + dim);
    const int64_t bytes = 2 * p.batch * p.length * heads * dim;
    if (span < bytes || std::min({strides.batch, strides.token, strides.head}) < dim) {
      emu::violation("cuDNN: %s overlaps itself", name);
    }
    if (p.packing == Packing::ragged) {
      if (strides.batch != p.length * strides.token)
        emu::violation("cuDNN: %s is not one run of tokens", name);
      declare_integers(offsets, 8 * (p.slots + 1));
    }
    written ? emu::note_operand(const_cast<void*>(data), span, bytes) : emu::note_operand(data, span, bytes);
  }

  /// One head of one sequence, as [length, dim].
  std::vector<float> load(int64_t sequence, int64_t head, int64_t length) const {
    std::vector<float> values(length * dim);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t at = offset(sequence, i / dim, head) + i % dim;
      values[i] = p.fp16 ? static_cast<float>(static_cast<const Float16*>(data)[at])
                         : static_cast<float>(static_cast<const BFloat16*>(data)[at]);
    }
    return values;
  }

  void store(int64_t sequence, int64_t head, const std::vector<float>& values, int64_t first = 0) const {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      static_cast<uint16_t*>(const_cast<void*>(data))[offset(sequence, first + i / dim, head) + i % dim] =
          p.fp16 ? Float16(values[i]).bits : BFloat16(values[i]).bits;
    }
  }

  int64_t offset(int64_t sequence, int64_t token, int64_t head) const {
    const int64_t start = p.packing == Packing::ragged ? static_cast<const int64_t*>(offsets)[sequence]
                                                       : sequence * strides.batch;
    return start + token * strides.token + head * strides.head;
  }
};

struct AttentionCall {
  AttentionCall(const Problem& problem, const Pointers& at)
      : p(problem),
        q{p, at.q, p.heads, p.head_dim, p.q, at.q_offsets},
        k{p, at.k, p.kv_heads, p.head_dim, p.k, at.k_offsets},
        v{p, at.v, p.kv_heads, p.value_dim, p.v, at.v_offsets},
        out{p,
            at.out,
            p.heads,
            p.value_dim,
            {p.length * p.heads * p.value_dim, p.heads * p.value_dim, p.value_dim},
            at.out_offsets},
        dout{p, at.dout, p.heads, p.value_dim, out.strides, at.out_offsets},
        dq{p, at.dq, p.heads, p.head_dim, p.dq, at.out_offsets},
        dk{p, at.dk, p.kv_heads, p.head_dim, p.dk, at.dk_offsets},
        dv{p, at.dv, p.kv_heads, p.value_dim, p.dv, at.dk_offsets},
        stats(static_cast<float*>(const_cast<void*>(at.stats))),
        lengths(static_cast<const int32_t*>(at.lengths)),
        begins(static_cast<const int32_t*>(at.begins)),
        ends(static_cast<const int32_t*>(at.ends)) {}

  void declare() const {
    q.declare("q", false);
    k.declare("k", false);
    v.declare("v", false);
    out.declare("out", !p.backward);
    if (p.packing == Packing::ragged) declare_integers(lengths, 4 * p.slots);
    if (p.packing == Packing::masked) {
      for (const int32_t* bounds : {begins, ends}) declare_integers(bounds, 4 * p.batch * p.length);
    }
    const int64_t stats_bytes = 4 * p.sequences() * p.heads * p.length;
    if (reinterpret_cast<uintptr_t>(stats) % 16 != 0)
      emu::violation("cuDNN: stats is not aligned to 16 bytes");
    if (!p.backward) return emu::note_operand(static_cast<void*>(stats), stats_bytes, stats_bytes);
    emu::note_operand(static_cast<const void*>(stats), stats_bytes, stats_bytes);
    dout.declare("dout", false);
    dq.declare("dq", true);
    dk.declare("dk", true);
    dv.declare("dv", true);
  }

  VisibleKeys visible_keys(int64_t sequence) const {
    if (p.packing == Packing::masked) return {p.causal, p.window, p.length, begins, ends};
    const int64_t length = p.packing == Packing::ragged ? lengths[sequence] : p.length;
    if (length < 0 || length > p.length) emu::violation("cuDNN: a slot holds %ld tokens", length);
    if (length == 0 && cudnnGetVersion() < 92500) emu::violation("cuDNN: before 9.25, no slot may be empty");
    return {p.causal, p.window, length};
  }

  static float dot(int64_t dim, const std::vector<float>& a, int64_t i, const std::vector<float>& b,
                   int64_t j) {
    const float* row = &a[i * dim];
    return std::inner_product(row, row + dim, &b[j * dim], 0.0F);
  }
  static void add(int64_t dim, std::vector<float>& sums, int64_t i, float weight, const std::vector<float>& x,
                  int64_t j) {
    for (int64_t c = 0; c < dim; ++c) sums[i * dim + c] += weight * x[j * dim + c];
  }
  /// What a tensor core gets, and what a head's share of dk and dv is stored as.
  float narrow(float value) const {
    return p.fp16 ? static_cast<float>(Float16(value)) : static_cast<float>(BFloat16(value));
  }
  float& log_sum(int64_t sequence, int64_t head, int64_t token) const {
    return stats[(sequence * p.heads + head) * p.length + token];
  }

  void forward(int64_t sequence, int64_t kv_head) const {
    const VisibleKeys visible = visible_keys(sequence);
    const int64_t length = visible.keys;
    const std::vector<float> keys = k.load(sequence, kv_head, length),
                             values = v.load(sequence, kv_head, length);
    const int64_t group = p.heads / p.kv_heads;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const std::vector<float> queries = q.load(sequence, head, length);
      std::vector<float> result(length * v.dim);
      for (int64_t i = 0; i < length; ++i) {
        const auto [begin, end] = visible(sequence, i);
        std::vector<float> scores(end - begin);
        for (int64_t j = begin; j < end; ++j) scores[j - begin] = p.scale * dot(k.dim, queries, i, keys, j);
        const float max = *std::max_element(scores.begin(), scores.end());
        float sum = 0;
        for (float& score : scores) sum += score = std::exp(score - max);
        for (int64_t j = begin; j < end; ++j)
          add(v.dim, result, i, narrow(scores[j - begin]) / sum, values, j);
        log_sum(sequence, head, i) = max + std::log(sum);
      }
      out.store(sequence, head, result);
    }
  }

  // Like cuDNN, it takes the forward pass's output and statistics on trust.
  void backward(int64_t sequence, int64_t kv_head) const {
    const VisibleKeys visible = visible_keys(sequence);
    const int64_t length = visible.keys;
    const std::vector<float> keys = k.load(sequence, kv_head, length),
                             values = v.load(sequence, kv_head, length);
    std::vector<float> dkeys(keys.size()), dvalues(values.size());
    const int64_t group = p.heads / p.kv_heads;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const std::vector<float> queries = q.load(sequence, head, length),
                               result = out.load(sequence, head, length);
      const std::vector<float> upstream = dout.load(sequence, head, length);
      std::vector<float> dqueries(queries.size()), head_dkeys(keys.size()), head_dvalues(values.size());
      for (int64_t i = 0; i < length; ++i) {
        const float mean = dot(v.dim, upstream, i, result, i);
        const auto [begin, end] = visible(sequence, i);
        for (int64_t j = begin; j < end; ++j) {
          const float probability =
              std::exp(p.scale * dot(k.dim, queries, i, keys, j) - log_sum(sequence, head, i));
          const float dscore = narrow(p.scale * probability * (dot(v.dim, upstream, i, values, j) - mean));
          add(v.dim, head_dvalues, j, narrow(probability), upstream, i);
          add(k.dim, head_dkeys, j, dscore, queries, i);
          add(k.dim, dqueries, i, dscore, keys, j);
        }
        // Hopper's kernel also takes the zeros that fill up its last tile of keys, with a score of 0.
        if (!p.causal && p.packing != Packing::ragged && length % 128 == 64 && cudnnGetVersion() < 92600)
          add(k.dim, dqueries, i, 0 * std::exp(-log_sum(sequence, head, i)), keys, 0);
      }
      dq.store(sequence, head, dqueries);
      for (size_t i = 0; i < keys.size(); ++i) dkeys[i] += narrow(head_dkeys[i]);
      for (size_t i = 0; i < values.size(); ++i) dvalues[i] += narrow(head_dvalues[i]);
    }
    dk.store(sequence, kv_head, dkeys);
    dv.store(sequence, kv_head, dvalues);
  }

  const Problem& p;
  HeadTensor q, k, v, out, dout, dq, dk, dv;
  float* stats;
  const int32_t *lengths, *begins, *ends;
};

/// The scores that one head of a row needs, were the row one document.
int64_t visible_scores(const Problem& p) {
  const int64_t reach = p.window > 0 ? p.window : p.length;
  return (2 * p.length - reach) * reach / (p.causal ? 2 : 1);
}

}  // namespace

struct Graph::State {
  Problem problem;
  bool trips_on_empty_slots = false;
};

Graph::Graph(const Problem& problem, const AbsentDevice* /*absent*/)
    : state_(std::make_unique<State>(State{problem})) {
  const bool ragged_fault =
      problem.packing == Packing::ragged && emu::faults().cudnn_ragged != emu::Fault::none;
  const emu::Fault fault = ragged_fault ? emu::faults().cudnn_ragged : emu::faults().cudnn;
  if ((problem.head_dim | problem.value_dim) % 8 != 0 ||
      std::max(problem.head_dim, problem.value_dim) > 256 || problem.heads % problem.kv_heads != 0 ||
      (problem.backward &&
       (problem.length == 1 || (problem.head_dim > 128 && emu::settings().architecture != 90))) ||
      fault == emu::Fault::refuses) {
    throw Failure("the emulated cuDNN does not support this problem");
  }
  Problem& p = state_->problem;
  if (fault == emu::Fault::miscomputes) p.scale *= 1.25F;
  if (fault == emu::Fault::drops_window) p.window = 0;
  if (fault == emu::Fault::drops_documents && p.packing == Packing::masked) p.packing = Packing::none;
  state_->trips_on_empty_slots = fault == emu::Fault::trips_on_empty_slots;
}

Graph::~Graph() = default;

// Close to what cuDNN asks for on sm_90: dq in fp32 or else all the scores, each row's dout . out, and with
// grouped queries dk and dv for every head.
int64_t Graph::workspace_bytes() const {
  const Problem& p = state_->problem;
  if (!p.backward) return 256;
  const int64_t by_token =
      (p.deterministic ? 0 : 4 * p.head_dim) + (p.heads > p.kv_heads ? 4 * p.head_dim : 0);
  const int64_t by_sequence = (p.deterministic ? 2 * p.length : 0) + 4;
  return p.heads * p.length * (p.batch * by_token + p.sequences() * by_sequence);
}

void Graph::execute(CUstream_st* stream, const Pointers& pointers) const {
  const Problem& p = state_->problem;
  AttentionCall(p, pointers).declare();
  emu::note_operand(pointers.workspace, workspace_bytes(), 0);
  const auto work = [p, pointers, bytes = workspace_bytes(), trips = state_->trips_on_empty_slots] {
    std::memset(pointers.workspace, 0xff, bytes);
    const AttentionCall call(p, pointers);
    for (int64_t i = 0; i < p.sequences() * p.kv_heads; ++i) {
      p.backward ? call.backward(i / p.kv_heads, i % p.kv_heads)
                 : call.forward(i / p.kv_heads, i % p.kv_heads);
    }
    if (trips && call.lengths[p.slots - 1] == 0) {
      (p.backward ? call.dq : call.out)
          .store(p.slots - 1, p.heads - 1, std::vector<float>(p.head_dim, NAN), -1);
    }
  };
  // There are two products forward and five backward.
  const int64_t product_flops = 2 * p.batch * p.heads * visible_scores(p) * (p.head_dim + p.value_dim) / 2;
  emu::enqueue(stream, work, p.backward ? "cuDNN attention backward" : "cuDNN attention",
               (p.backward ? 5 : 2) * product_flops);
}

}  // namespace wg::kernels::cudnn
