// A row is cut into pieces, each of which a warp, or part of one, reduces to its best k keys in order. Those
// lists are then merged, several at a time, until one is left.
#include <bit>
#include <utility>

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/topk.h>

namespace wg::kernels::cuda {
namespace {

using kernels::detail::kNoRankKey;
using kernels::detail::RankKey;

constexpr int kPacksPerLane = 2;
constexpr int kMergedLists = 8;

/// For each row of n elements, and each piece of `span` of them, the best keys in descending order.
struct Lists {
  Lists(int64_t row_length, int64_t piece_length, int64_t k)
      : n(row_length), span(piece_length), pieces(ceil_div(n, span)), pitch(std::min(k, span)) {}

  /// Only a row's last list can be shorter than the pitch.
  __device__ int64_t length(int64_t piece) const { return std::min(int64_t{pitch}, n - piece * span); }
  __device__ int64_t start(int64_t row, int64_t piece) const { return (row * pieces + piece) * pitch; }

  int64_t n, span, pieces, pitch;
};

/// Where a pass writes: keys for the next pass, or the result if it is the last.
struct Ranking {
  Lists lists;
  RankKey* keys;
  int32_t* indices;

  __device__ void put(int64_t row, int64_t piece, int64_t rank, RankKey key) const {
    const int64_t at = lists.start(row, piece) + rank;
    if (keys != nullptr) {
      keys[at] = key;
    } else {
      indices[at] = kernels::detail::ranked_index(key);
    }
  }
};

// A group of `lanes` lanes holds a piece in registers, and finds one key in each round.
__global__ void __launch_bounds__(kThreads)
    top_of_pieces_kernel(Ranking out, Reader floats, const int32_t* integers, int64_t rows, int lanes,
                         bool largest) {
  const Lists& lists = out.lists;
  const int64_t group = thread_index() / lanes, row = group / lists.pieces,
                piece = group - row * lists.pieces;
  const int lane = static_cast<int>(threadIdx.x) % lanes;
  const int64_t n = row < rows ? lists.n : 0;  // surplus lanes still take part in the exchanges
  const auto column = [&](int pack) { return piece * lists.span + (pack * lanes + lane) * kPack; };
  RawPack raw[kPacksPerLane];
#pragma unroll
  for (int p = 0; p < kPacksPerLane; ++p) raw[p] = floats.fetch(row * n + column(p), n - column(p));
  RankKey keys[kPacksPerLane * kPack];
#pragma unroll
  for (int p = 0; p < kPacksPerLane; ++p) {
    const Pack values = floats.widen(raw[p]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int64_t at = column(p) + i;
      const int32_t order =
          integers != nullptr && at < n ? integers[row * n + at] : kernels::detail::float_order(values[i]);
      keys[p * kPack + i] = at < n ? kernels::detail::rank_key(order, at, largest) : kNoRankKey;
    }
  }
  const auto larger = [](RankKey a, RankKey b) { return a > b ? a : b; };
  for (int64_t rank = 0; rank < lists.pitch; ++rank) {
    RankKey best = kNoRankKey;
#pragma unroll
    for (const RankKey key : keys) best = larger(best, key);
    best = warp_reduce(best, larger, lanes);
    if (lane == 0 && best != kNoRankKey) out.put(row, piece, rank, best);
#pragma unroll
    for (RankKey& key : keys) key = key == best ? kNoRankKey : key;
  }
}

/// How many of a descending list's keys are larger than `key`.
__device__ int64_t count_above(const RankKey* list, int64_t length, RankKey key) {
  int64_t count = 0;
  while (count < length) {
    const int64_t middle = (count + length) / 2;
    if (list[middle] > key) {
      count = middle + 1;
    } else {
      length = middle;
    }
  }
  return count;
}

// One thread for each key, whose rank in the merged list is the number of larger ones.
__global__ void __launch_bounds__(kThreads)
    top_merge_kernel(Ranking out, const RankKey* keys, Lists lists, int64_t rows) {
  const int64_t at = thread_index(), list = at / lists.pitch;
  const int64_t row = list / lists.pieces, piece = list - row * lists.pieces;
  if (row >= rows || at - list * lists.pitch >= lists.length(piece)) return;
  const RankKey key = keys[at];
  const int64_t first = piece - piece % kMergedLists;
  int64_t rank = 0;
  for (int64_t other = first; other < first + kMergedLists && other < lists.pieces; ++other) {
    rank += count_above(keys + lists.start(row, other), lists.length(other), key);
  }
  if (rank < out.lists.pitch) out.put(row, piece / kMergedLists, rank, key);
}

}  // namespace

void top_indices(const Tensor& indices, const Tensor& x, bool largest) {
  const Device device = x.device();
  const int64_t rows = x.size(0), n = x.size(1), k = indices.size(1);
  Tensor keys;
  const auto ranking = [&](const Lists& lists) -> Ranking {
    if (lists.pieces == 1) return {lists, nullptr, output<int32_t>(indices)};
    keys = Tensor::empty({rows, lists.pieces, lists.pitch}, DType::int64, device);
    return {lists, output<RankKey>(keys), nullptr};
  };
  constexpr int kPerLane = kPacksPerLane * kPack;
  const int lanes = std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(ceil_div(n, kPerLane), kWarp)));
  Lists lists(n, lanes * kPerLane, k);
  const bool floats = is_float(x.dtype());
  launch("top_of_pieces", top_of_pieces_kernel, linear_grid(device, rows * lists.pieces * lanes),
         ranking(lists), Reader(floats ? x : Tensor()), input<int32_t>(floats ? Tensor() : x), rows, lanes,
         largest);
  while (lists.pieces > 1) {
    const Tensor unmerged = std::exchange(keys, {});
    const Lists merged(n, lists.span * kMergedLists, k);
    launch("top_merge", top_merge_kernel, linear_grid(device, unmerged.numel()), ranking(merged),
           input<RankKey>(unmerged), lists, rows);
    lists = merged;
  }
}

}  // namespace wg::kernels::cuda
