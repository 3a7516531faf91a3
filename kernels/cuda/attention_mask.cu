#include <cfloat>

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/attention_mask.h>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/math.cuh>

namespace wg::kernels::cuda {
namespace {

constexpr int kScanThreads = 512;

struct DocumentOperands {
  int32_t *positions, *begins, *ends, *starts;
  const int32_t* ids;
  int64_t length, tokens, most;

  __device__ bool starts_at(int64_t token) const {
    return static_cast<int>(token) % static_cast<int>(length) == 0 || ids[token] != ids[token - 1];
  }
};

/// The documents that start in a stretch of tokens. With none, `first` and `last` lose to any token.
struct Starts {
  int count, first, last;
};

// One block. Each thread takes a stretch of the tokens, and learns from the others what lies on either side.
__global__ void __launch_bounds__(kScanThreads, 1) find_documents_kernel(DocumentOperands p) {
  __shared__ Starts of_thread[kScanThreads];
  const int64_t stretch = (p.tokens + blockDim.x - 1) / blockDim.x;
  const int64_t from = std::min(threadIdx.x * stretch, p.tokens), to = std::min(from + stretch, p.tokens);
  Starts own = {0, INT32_MAX, 0};
  for (auto token = static_cast<int>(from); token < to; ++token) {
    if (p.starts_at(token)) own = {own.count + 1, std::min(own.first, token), token};
  }
  of_thread[threadIdx.x] = own;
  __syncthreads();

  int64_t number = 0, total = 0, begin = 0, end = p.tokens;
  for (unsigned other = 0; other < blockDim.x; ++other) {
    const Starts theirs = of_thread[other];
    total += theirs.count;
    if (other < threadIdx.x) {
      number += theirs.count;
      begin = std::max<int64_t>(begin, theirs.last);
    }
    if (other > threadIdx.x) end = std::min<int64_t>(end, theirs.first);
  }
  for (int64_t token = from; token < to; ++token) {
    if (p.starts_at(token)) {
      begin = token;
      if (p.starts != nullptr && number <= p.most) p.starts[number++] = static_cast<int32_t>(token);
    }
    p.positions[token] = static_cast<int32_t>(token - begin);
    p.begins[token] = static_cast<int32_t>(begin) % static_cast<int32_t>(p.length);
  }
  for (int64_t token = to - 1; token >= from; --token) {
    p.ends[token] = static_cast<int32_t>(end - 1) % static_cast<int32_t>(p.length) + 1;
    if (p.starts_at(token)) end = token;
  }
  for (int64_t slot = total + threadIdx.x; p.starts != nullptr && slot <= p.most; slot += blockDim.x) {
    p.starts[slot] = static_cast<int32_t>(p.tokens);
  }
}

// A block takes one row. In the first pass a thread rescales its sum whenever its maximum grows.
__global__ void __launch_bounds__(kThreads)
    masked_softmax_kernel(Writer y, float* log_sums, Reader x, int64_t rows, int64_t n, VisibleKeys visible,
                          ScorePlace place) {
  const int64_t query = (place.first_row + blockIdx.x % rows) % place.queries;
  const KeyRange seen =
      visible((place.first_matrix + blockIdx.x / rows) / place.kv_heads, place.keys - place.queries + query);
  const int64_t first = blockIdx.x * n, step = int64_t{blockDim.x} * kPack;
  const auto load = [&](int64_t column) {
    const Pack v = x.load(first + column, column + kPack > seen.begin ? seen.end - column : 0);
    return make_pack(
        [&](int i) { return column + i >= seen.begin && column + i < seen.end ? v[i] : -INFINITY; });
  };
  float max = -FLT_MAX, sum = 0;
  for (int64_t column = (seen.begin / kPack + threadIdx.x) * kPack; column < seen.end; column += step) {
    const Pack v = load(column);
    const float before = max;
#pragma unroll
    for (int i = 0; i < kPack; ++i) max = fmaxf(max, v[i]);
    sum = sum * fast_exp(before - max) + total_of(make_pack([&](int i) { return fast_exp(v[i] - max); }));
  }
  const float row_max = block_max(max), row_sum = block_sum(sum * fast_exp(max - row_max));
  if (log_sums != nullptr && threadIdx.x == 0) log_sums[blockIdx.x] = row_max + logf(row_sum);
  const float factor = 1 / row_sum;
  for (int64_t column = threadIdx.x * kPack; column < n; column += step) {
    const Pack v = load(column);
    y.overwrite(first + column, n - column,
                make_pack([&](int i) { return fast_exp(v[i] - row_max) * factor; }));
  }
}

struct TokenStrides {
  int64_t of[kRaggedLayouts];
};

__global__ void __launch_bounds__(kThreads)
    slot_tables_kernel(int32_t* lengths, int64_t* offsets, int64_t pitch, const int32_t* starts,
                       int64_t slots, TokenStrides strides) {
  const int64_t slot = thread_index();
  if (slot > slots) return;
  if (slot < slots) lengths[slot] = starts[slot + 1] - starts[slot];
#pragma unroll
  for (int i = 0; i < kRaggedLayouts; ++i) offsets[i * pitch + slot] = starts[slot] * strides.of[i];
}

// A block takes one slot's head, or with the last `heads` blocks, that head of the tokens that have no slot.
template <bool kToSlots>
__global__ void __launch_bounds__(kThreads)
    slot_stats_kernel(float* to, const float* from, const int32_t* starts, int64_t slots, int64_t heads,
                      int64_t length, int64_t tokens) {
  const int64_t slot = blockIdx.x / heads, head = blockIdx.x % heads, start = starts[slot];
  const auto in_rows = [&](int64_t token) {
    return (token / length * heads + head) * length + token % length;
  };
  if (slot == slots) {
    for (int64_t token = start + threadIdx.x; token < tokens; token += blockDim.x) to[in_rows(token)] = NAN;
    return;
  }
  const int64_t count = starts[slot + 1] - start, in_row = in_rows(start), in_slot = blockIdx.x * length;
  for (int64_t i = threadIdx.x; i < (kToSlots ? length : count); i += blockDim.x) {
    if (kToSlots) {
      to[in_slot + i] = i < count ? from[in_row + i] : 0;
    } else {
      to[in_row + i] = from[in_slot + i];
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    spoil_kernel(Writer x, const int32_t* first_token, int64_t per_token, int64_t n) {
  for (int64_t i = *first_token * per_token + thread_index(); i < n; i += int64_t{gridDim.x} * blockDim.x) {
    x.put(i, NAN);
  }
}

template <bool kToSlots>
void move_stats(const Tensor& to, const Tensor& from, const Documents& documents) {
  const int64_t slots = documents.most(), heads = to.size(1), length = to.size(2);
  launch("slot_stats", slot_stats_kernel<kToSlots>,
         {to.device(), blocks_for((kToSlots ? slots : slots + 1) * heads, 1), threads_for(length)},
         output<float>(to), input<float>(from), input<int32_t>(documents.starts()), slots, heads, length,
         documents.positions().numel());
}

}  // namespace

void find_documents(const Documents& documents, const Tensor& ids) {
  launch("find_documents", find_documents_kernel,
         {ids.device(), 1, threads_for(ceil_div(ids.numel(), 4), kScanThreads)},
         DocumentOperands{.positions = output<int32_t>(documents.positions()),
                          .begins = output<int32_t>(documents.begins()),
                          .ends = output<int32_t>(documents.ends()),
                          .starts = output<int32_t>(documents.starts()),
                          .ids = input<int32_t>(ids),
                          .length = ids.size(1),
                          .tokens = ids.numel(),
                          .most = documents.most()});
}

void masked_softmax(const Tensor& y, const Tensor& log_sums, const Tensor& scores, const AttentionMask& mask,
                    const ScorePlace& place) {
  const int64_t rows = scores.size(1), n = scores.size(2);
  const VisibleKeys visible = {mask.causal, mask.window, place.keys, input<int32_t>(mask.documents.begins()),
                               input<int32_t>(mask.documents.ends())};
  launch("masked_softmax", masked_softmax_kernel,
         {y.device(), blocks_for(scores.size(0) * rows, 1), threads_for(ceil_div(n, 4 * kPack))}, Writer(y),
         output<float>(log_sums), Reader(scores), rows, n, visible, place);
}

SlotTables slot_tables(const Documents& documents, const std::array<int64_t, kRaggedLayouts>& token_strides) {
  const Device device = documents.starts().device();
  const int64_t slots = documents.most(), pitch = round_up(slots + 1, 2);
  SlotTables tables = {Tensor::empty({slots}, DType::int32, device),
                       Tensor::empty({kRaggedLayouts, pitch}, DType::int64, device)};
  TokenStrides strides = {};
  std::ranges::copy(token_strides, strides.of);
  launch("slot_tables", slot_tables_kernel, linear_grid(device, slots + 1), output<int32_t>(tables.lengths),
         output<int64_t>(tables.offsets), pitch, input<int32_t>(documents.starts()), slots, strides);
  return tables;
}

void stats_to_slots(const Tensor& by_slot, const Tensor& by_row, const Documents& documents) {
  move_stats<true>(by_slot, by_row, documents);
}

void stats_from_slots(const Tensor& by_row, const Tensor& by_slot, const Documents& documents) {
  move_stats<false>(by_row, by_slot, documents);
}

void spoil_tokens_without_slot(const Tensor& x, const Documents& documents) {
  const int64_t slots = documents.most();
  launch("spoil_tokens", spoil_kernel, {x.device(), blocks_for(resident_blocks(x.device(), 1), 1), kWarp},
         Writer(x, 0), input<int32_t>(documents.starts().slice(0, slots, slots + 1)),
         x.numel() / documents.positions().numel(), x.numel());
}

}  // namespace wg::kernels::cuda
